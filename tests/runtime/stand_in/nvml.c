// Stands in for NVML. STAND_IN_CARDS has a letter for each card: an H100, an A100, an L4, or an H100 under MIG.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED };
static int users;

int nvmlInit_v2(void) { return users++, OK; }
int nvmlShutdown(void) { return users--, OK; }
int nvmlDeviceGetCount_v2(unsigned* n) { *n = strlen(getenv("STAND_IN_CARDS")); return users ? OK : UNINITIALIZED; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, char** card) { *card = getenv("STAND_IN_CARDS") + index; return OK; }
int nvmlDeviceGetMigMode(char* card, unsigned* current, unsigned* pending) {
  if (*card == 'L') return NOT_SUPPORTED;
  *current = *pending = *card == 'M';
  return OK;
}
int nvmlDeviceGetCudaComputeCapability(char* card, int* major, int* minor) {
  *major = *card == 'A' || *card == 'L' ? 8 : 9, *minor = *card == 'L' ? 9 : 0;
  return OK;
}
int nvmlDeviceGetNumGpuCores(char* card, unsigned* cores) {
  *cores = *card == 'A' ? 6912 : *card == 'L' ? 7424 : 16896;
  return OK;
}
