// Runs a launch on one CPU thread, each GPU thread being a fiber.
//
// The schedule is the least kind one. Blocks run last to first. A wave runs as far as the next barrier before another
// starts, and a lane as far as the next instruction that involves its wave. A copy to LDS spoils its destination at
// once, and lands only at a wait that covers it.
//
// The ziglang wheel's clang finds no system headers, so the few functions of libc are declared here.
#include "machine.h"

extern "C" {
int vsnprintf(char*, unsigned long, const char*, __builtin_va_list);
int snprintf(char*, unsigned long, const char*, ...);
int sigaction(int, const void*, void*);
void* sysv_signal(int, void (*)(int));  // leaves the signal unblocked, so its handler need not return
void host_switch(void** save, void* resume);

alignas(256) char pt_lds_bytes[256 << 10];
}

// swapcontext would make a system call each time.
asm(".text\n.hidden host_switch\n.globl host_switch\nhost_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

namespace host {
namespace {

constexpr int MOST_THREADS = 1024, STACK_BYTES = (256 << 10) + 192, MOST_COPIES = 64;  // stacks differ in cache set
constexpr char POISON = char(0xff);  // NaN in every float type but FNUZ, where it is the most negative number

#define HOST_RECORD(form, name, targets, size, depth, element, ...) {#name, targets, size, depth, element},
const Instruction INSTRUCTIONS[] = {HOST_INSTRUCTIONS(HOST_RECORD) HOST_SCALED_INSTRUCTIONS(HOST_RECORD)};

// Lanes that wait for different things have diverged, and the earliest in this list goes first.
enum State { READY, COPY, FIRST_LANE, PERMUTE, WAIT, WAVE_BARRIER, MATRIX, BLOCK_BARRIER, FINISHED };

struct Copy { char *to, data[16]; int bytes; };
struct Span { char *start, *stop; };
struct Thread {
  void* stack;
  State state;
  int selector, value, result;
  const void *a, *b;
  void* sums;
  unsigned issued, landed;
  Copy copies[MOST_COPIES];
};

struct Launch {
  void (*kernel)(void**);
  void** arguments;
  const Span* allocations;
  int allocation_count, target, grid[3], threads, lds_bytes;
} launch;

Thread threads[MOST_THREADS], *current;
alignas(16) char stacks[MOST_THREADS][STACK_BYTES];
void *scheduler, *caller;
alignas(16) char scheduler_stack[STACK_BYTES];
int block[3];
char failure[512];

int wave_size() { return launch.target & CDNA ? 64 : 32; }

void wait_for(State state) {
  current->state = state;
  host_switch(&current->stack, scheduler);
}

// A stack on which host_switch "returns" into the function.
void* fresh_stack(char* stack, void (*function)()) {
  void** top = (void**)(stack + STACK_BYTES);
  top[-1] = nullptr, top[-2] = (void*)function;
  return top - 8;
}

float decode_float8(unsigned bits, int mantissa, bool fnuz) {
  const int top = (128 >> mantissa) - 1, exponent = (bits & 127) >> mantissa, fraction = bits & ((1 << mantissa) - 1);
  const float sign = bits & 128 ? -1 : 1;
  if (fnuz ? bits == 128 : mantissa == 3 && (bits & 127) == 127) return __builtin_nanf("");
  if (!fnuz && mantissa == 2 && exponent == top) return fraction ? __builtin_nanf("") : sign * __builtin_inff();
  const int scale = (exponent ? exponent : 1) - (top / 2 + fnuz) - mantissa;
  return sign * (fraction + (exponent ? 1 << mantissa : 0)) * __builtin_bit_cast(float, (127 + scale) << 23);
}

float decode(Element element, const void* operand, int slot) {
  switch (element) {
    case F32: return ((const float*)operand)[slot];
    case XF32: return __builtin_bit_cast(float, ((const unsigned*)operand)[slot] >> 13 << 13);  // 10 bits of mantissa
    case F16: return ((const _Float16*)operand)[slot];
    case BF16: return __builtin_bit_cast(float, unsigned(((const unsigned short*)operand)[slot]) << 16);
    case I8: return ((const signed char*)operand)[slot];
    case FP4: {
      constexpr float MAGNITUDES[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
      const unsigned code = ((const unsigned char*)operand)[slot / 2] >> slot % 2 * 4;
      return code & 8 ? -MAGNITUDES[code & 7] : MAGNITUDES[code & 7];
    }
    default: return decode_float8(((const unsigned char*)operand)[slot], element == FP8 ? 3 : 2, launch.target == gfx942);
  }
}

// Puts a lane's elements of one operand in its row, each times the scale of its block.
void put_scaled(const Instruction& it, const Thread* lanes, int lane, const void* Thread::*which, double* row) {
  const auto& own = *(const ScaledOperand*)(lanes[lane].*which);
  if (own.format != 0 && own.format != 1 && own.format != 4) fail("the format %d of %s is not modelled", own.format, it.name);
  const Element element = own.format == 0 ? FP8 : own.format == 1 ? BF8 : FP4;
  for (int slot = 0; slot < 32; ++slot) {
    const int k = element == FP4 ? it.k_of_nibble(lane, slot) : it.k(lane, slot);
    const long exponent = ((const ScaledOperand*)(lanes[it.scaling_lane(lane % it.size, k)].*which))->exponent;
    const double scale = exponent == 255 ? __builtin_nan("") : __builtin_bit_cast(double, (exponent - 127 + 1023) << 52);
    row[k] = decode(element, &own.codes, slot) * scale;
  }
}

void multiply_wave(Thread* lanes) {
  const Instruction& it = INSTRUCTIONS[lanes->selector];
  if (!(it.targets & launch.target)) fail("this target has no %s", it.name);
  for (int lane = 0; lane < it.lanes(); ++lane)
    if (lanes[lane].state != MATRIX || lanes[lane].selector != lanes->selector) fail("lane %d does not reach %s", lane, it.name);
  double a[32][128], b[32][128];
  for (int lane = 0; lane < it.lanes(); ++lane) {
    const Thread& own = lanes[lane];
    if (it.element == AS_TOLD) {
      put_scaled(it, lanes, lane, &Thread::a, a[lane % it.size]);
      put_scaled(it, lanes, lane, &Thread::b, b[lane % it.size]);
      continue;
    }
    if (it.targets == gfx1100 && lane >= 16) {
      const int bytes = it.element == I8 ? 16 : 32;
      if (__builtin_memcmp(own.a, lanes[lane - 16].a, bytes) || __builtin_memcmp(own.b, lanes[lane - 16].b, bytes))
        fail("lane %d does not repeat the operands of lane %d in %s", lane, lane - 16, it.name);
    }
    for (int slot = 0, slots = it.operand_slots(); slot < slots; ++slot) {
      const int k = it.k(lane, slot);
      a[lane % it.size][k] = it.operand_as_taken(decode(it.element, own.a, slot), launch.target);
      b[lane % it.size][k] = it.operand_as_taken(decode(it.element, own.b, slot), launch.target);
    }
  }
  for (int lane = 0; lane < it.lanes(); ++lane) {
    for (int slot = 0, slots = it.sum_slots(); slot < slots; ++slot) {
      const double *row = a[it.row(lane, slot)], *column = b[lane % it.size];
      double sum = 0;
      for (int k = 0; k < it.depth; ++k) sum += row[k] * column[k];
      if (it.element == I8) ((unsigned*)lanes[lane].sums)[slot] += int(sum);
      else {
        float& total = ((float*)lanes[lane].sums)[slot];
        total = it.sum_as_kept(it.sum_as_kept(total, launch.target) + sum, launch.target);
      }
    }
  }
}

void land(Thread& thread, unsigned most_pending) {
  while (thread.issued - thread.landed > most_pending) {
    const Copy& copy = thread.copies[thread.landed++ % MOST_COPIES];
    __builtin_memcpy(copy.to, copy.data, copy.bytes);
  }
}

// Does the instruction for the lanes that wait at it.
void execute(State state, Thread* lanes) {
  const int size = wave_size();
  const Thread* first = lanes;
  while (first->state != state) ++first;
  if (state == MATRIX && first != lanes) fail("lane 0 does not reach %s", INSTRUCTIONS[first->selector].name);
  if (state == MATRIX) multiply_wave(lanes);
  for (Thread* lane = lanes; lane < lanes + size; ++lane) {
    if (lane->state != state) continue;
    if (state == WAIT) land(*lane, lane->selector);
    if (state == FIRST_LANE && lane->value != first->value)
      fail("readfirstlane of a value that differs between lanes: %d and %d", first->value, lane->value);
    if (state == PERMUTE) {
      const Thread& source = lanes[lane->selector >> 2 & (size - 1)];
      lane->result = source.state == PERMUTE ? source.value : 0;
    }
  }
  for (Thread* lane = lanes; lane < lanes + size; ++lane)
    if (lane->state == state) lane->state = READY;
}

void run_wave(Thread* lanes) {
  for (;;) {
    State next = FINISHED;
    for (current = lanes; current < lanes + wave_size(); ++current) {
      if (current->state == READY) host_switch(&scheduler, current->stack);
      if (current->state < next) next = current->state;
    }
    current = lanes;
    if (next >= BLOCK_BARRIER) return;
    execute(next, lanes);
  }
}

void run_thread() {
  launch.kernel(launch.arguments);
  wait_for(FINISHED);
}

void run_block() {
  __builtin_memset(pt_lds_bytes, POISON, launch.lds_bytes);
  for (int i = 0; i < launch.threads; ++i) {
    threads[i].stack = fresh_stack(stacks[i], run_thread);
    threads[i].state = READY, threads[i].issued = threads[i].landed = 0;
  }
  for (;;) {
    for (int i = 0; i < launch.threads; i += wave_size()) run_wave(threads + i);
    int waiting = 0;
    for (int i = 0; i < launch.threads; ++i)
      if (threads[i].state == BLOCK_BARRIER) threads[i].state = READY, ++waiting;
    if (!waiting) return;
    if (waiting < launch.threads) fail("only %d of %d threads reach a barrier", waiting, launch.threads);
  }
}

void run_grid() {
  __builtin_memset(pt_lds_bytes, POISON, sizeof pt_lds_bytes);
  for (block[2] = launch.grid[2]; block[2]--;)
    for (block[1] = launch.grid[1]; block[1]--;)
      for (block[0] = launch.grid[0]; block[0]--;) run_block();
  block[0] = block[1] = block[2] = 0;
  for (unsigned at = launch.lds_bytes; at < sizeof pt_lds_bytes; ++at)
    if (pt_lds_bytes[at] != POISON) fail("some block wrote byte %u of LDS, but has %d", at, launch.lds_bytes);
  host_switch(&scheduler, caller);
}

}  // namespace

void fail(const char* format, ...) {
  const int used = snprintf(failure, sizeof failure, "block (%d, %d, %d), thread %u: ", block[0], block[1], block[2], thread_id());
  __builtin_va_list values;
  __builtin_va_start(values, format);
  vsnprintf(failure + used, sizeof failure - used, format, values);
  __builtin_va_end(values);
  host_switch(&scheduler, caller);
  __builtin_unreachable();
}

unsigned thread_id() { return current - threads; }
unsigned block_id(int axis) { return block[axis]; }
void block_barrier() { wait_for(BLOCK_BARRIER); }
void wave_barrier() { wait_for(WAVE_BARRIER); }

int read_first_lane(int value) {
  current->value = value;
  wait_for(FIRST_LANE);
  return value;
}

int permute(int byte_address, int value) {
  current->selector = byte_address, current->value = value;
  wait_for(PERMUTE);
  return current->result;
}

void multiply(Opcode opcode, const void* a, const void* b, void* sums) {
  current->selector = opcode, current->a = a, current->b = b, current->sums = sums;
  wait_for(MATRIX);
}

// Where the hardware's answer is unconfirmed, there is none.
char* locate(Buffer buffer, unsigned offset, unsigned scalar_offset, int bytes) {
  if (buffer.flags != (launch.target & CDNA ? 0x00020000 : 0x31004000)) fail("a buffer has the flags %#x", buffer.flags);
  const unsigned long start = (unsigned long)offset + scalar_offset;
  if (offset >= buffer.bytes) {
    if (start >> 32) fail("a buffer's offsets, %u and %u, wrap round", offset, scalar_offset);
    return nullptr;
  }
  if (start + bytes > buffer.bytes) fail("%d bytes at %u + %u straddle a buffer's end", bytes, offset, scalar_offset);
  char* address = buffer.base + start;
  if ((unsigned long)address % bytes) fail("a buffer access of %d bytes is misaligned", bytes);
  for (const Span* span = launch.allocations; span < launch.allocations + launch.allocation_count; ++span)
    if (span->start <= address && address + bytes <= span->stop) return address;
  fail("a buffer access at offset %lu is outside every allocation", start);
}

void copy_to_lds(char* wave_address, const char* from, int bytes) {
  if (!(launch.target & CDNA) || !(bytes == 4 || (bytes == 16 && launch.target == gfx950)))
    fail("this target has no copy of %d bytes to LDS", bytes);
  wait_for(COPY);
  land(*current, MOST_COPIES - 1);  // the counter has six bits
  Copy& copy = current->copies[current->issued++ % MOST_COPIES];
  copy = {wave_address + thread_id() % wave_size() * bytes, {}, bytes};
  if (copy.to < pt_lds_bytes || copy.to + bytes > pt_lds_bytes + launch.lds_bytes) fail("a copy lands outside LDS");
  if (from) __builtin_memcpy(copy.data, from, bytes);
  __builtin_memset(copy.to, POISON, bytes);
}

// Other loads count too on a GPU, but only ever make a wait cover more copies.
void wait_for_copies(unsigned most_pending) {
  if (!(launch.target & CDNA)) fail("s_waitcnt is modelled for gfx9 only");
  current->selector = most_pending;
  wait_for(WAIT);
}

// Returns what went wrong, or null.
extern "C" const char* host_launch(const Launch* given) {
  constexpr int SIGNALS[] = {/* SIGILL */ 4, /* SIGBUS */ 7, /* SIGFPE */ 8, /* SIGSEGV */ 11};
  long handlers[4][32];
  for (int i = 0; i < 4; ++i) {
    sigaction(SIGNALS[i], nullptr, handlers[i]);
    sysv_signal(SIGNALS[i], [](int number) { fail(number == 8 ? "a division by zero" : "a bad address (signal %d)", number); });
  }
  launch = *given, current = threads, failure[0] = 0;
  host_switch(&caller, fresh_stack(scheduler_stack, run_grid));
  for (int i = 0; i < 4; ++i) sigaction(SIGNALS[i], handlers[i], nullptr);
  return failure[0] ? failure : nullptr;
}

// For checking the lane maps: fills in each lane's k and rows, and returns the name, or null after the last.
extern "C" const char* host_describe(int opcode, int* facts, int (*k)[32], int (*rows)[32]) {
  if (opcode >= OPCODES) return nullptr;
  const Instruction& it = INSTRUCTIONS[opcode];
  facts[0] = it.targets, facts[1] = it.size, facts[2] = it.lanes(), facts[3] = it.operand_slots(), facts[4] = it.sum_slots();
  for (int lane = 0; lane < it.lanes(); ++lane)
    for (int slot = 0; slot < 32; ++slot) k[lane][slot] = it.k(lane, slot), rows[lane][slot] = it.row(lane, slot);
  return it.name;
}

}  // namespace host

// On a CPU without bf16, clang carries a __bf16 from block to block as a float, and calls this to get it back.
extern "C" __bf16 __truncsfbf2(float exact) {
  return __builtin_bit_cast(__bf16, (unsigned short)(__builtin_bit_cast(unsigned, exact) >> 16));
}
