/* Each pair takes buffers and queue pairs, which a team of thousands cannot spare. */
#include "team_lib/nccl/pairing_limit.h"

const int nccl_pairing_limit = 64;
