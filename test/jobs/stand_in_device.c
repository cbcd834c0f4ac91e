/* Plans and the hierarchy on a memory that the host cannot touch. */
#include "model.h"
