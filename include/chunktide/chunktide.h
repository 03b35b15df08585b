#pragma once

#include "chunktide/checkpoint.h"
#include "chunktide/config.h"
#include "chunktide/engine.h"
#include "chunktide/error.h"
#include "chunktide/eviction.h"
#include "chunktide/held_weights.h"
#include "chunktide/recompute.h"
#include "chunktide/simulate.h"
#include "chunktide/version.h"
