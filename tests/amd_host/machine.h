// What machine.cpp offers a running kernel.
#pragma once
#include "matrix.h"

namespace host {

struct Buffer {
  char* base;
  unsigned bytes, flags;
};

[[noreturn]] void fail(const char* format, ...);
unsigned thread_id();
unsigned block_id(int axis);
void block_barrier();
void wave_barrier();
int read_first_lane(int value);
int permute(int byte_address, int value);
void multiply(Opcode opcode, const void* a, const void* b, void* sums);
char* locate(Buffer buffer, unsigned offset, unsigned scalar_offset, int bytes);  // null if out of range
void copy_to_lds(char* wave_address, const char* from, int bytes);
void wait_for_copies(unsigned most_pending);

}  // namespace host
