// The whole kernel. An isa_*.cpp includes it in an unnamed namespace, after it has defined:
//   kLanes      floats in a vector
//   kVectors    vectors of queries in a tile
//   kBlockRows  rows of a product held in registers

// clang-format off
#include "simd.h"
#include "prefetch.h"
#include "matmul.h"
#include "elementary.h"
#include "dropout.h"
#include "panel.h"
#include "places.h"
#include "interpreter.h"
#include "tile.h"
#include "keys.h"
#include "few_heads.h"
#include "chunk.h"
#include "output.h"
#include "forward.h"
#include "backward.h"
#include "top.h"
#include "append.h"
#include "decoding.h"
