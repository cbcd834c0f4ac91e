/* On the stand-in, a team of nine ranks is a large one. */
#include "team_lib/nccl/pairing_limit.h"

const int nccl_pairing_limit = 8;
