// Lets a builtin ask which target runs it.
#pragma once
#include "machine.h"

namespace host {

int running_target();  // build.py defines it

static inline void require(int targets, const char* instruction) {
  if (!(running_target() & targets)) fail("this target has no %s", instruction);
}

}  // namespace host
