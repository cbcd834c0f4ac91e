/* Ranks that make different calls. */
#include "model.h"
