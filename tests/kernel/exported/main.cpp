// Runs the exported kernel `k` as a user's program would: main ARGUMENT...
// FIELD=NUMBER sets a field. FIELD@FILE+OFFSET copies a file to the GPU, and back once the kernel has run.
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "k.h"

#ifdef AMD
extern "C" int hipMalloc(void**, size_t), hipMemcpy(void*, void*, size_t, int);
#define allocate hipMalloc
#define transfer hipMemcpy
#else
#include <cuda_runtime.h>
#define allocate cudaMalloc
#define transfer(to, from, bytes, direction) cudaMemcpy(to, from, bytes, cudaMemcpyKind(direction))
#endif

struct File { std::string path; std::vector<char> bytes; void* device; };
std::vector<File> files;

void set(int64_t& field, const std::string& text) { field = std::stoll(text); }
void set(float& field, const std::string& text) { field = std::stof(text); }
template <class T>
void set(T*& field, const std::string& text) {
  const std::string path = text.substr(0, text.rfind('+'));
  size_t at = 0;
  while (at < files.size() && files[at].path != path) ++at;
  if (at == files.size()) {
    std::ifstream stream(path, std::ios::binary);
    File& file = files.emplace_back(File{path, {std::istreambuf_iterator<char>(stream), {}}, nullptr});
    if (allocate(&file.device, file.bytes.size()) || transfer(file.device, file.bytes.data(), file.bytes.size(), 1)) abort();
  }
  field = (char*)files[at].device + std::stoll(text.substr(path.size()));
}

extern "C" int run(int count, const char** texts) {
  k_arguments x = k_planned();
  files.clear();
  for (int i = 1; i < count; ++i) {
    const std::string text = texts[i], name = text.substr(0, text.find_first_of("=@"));
#define FIELD(field) if (name == #field) set(x.field, text.substr(name.size() + 1));
#include "fields.h"
  }
  void* workspace = nullptr;
  const int64_t bytes = k_workspace_bytes(&x);
  if (bytes > 0 && allocate(&workspace, bytes)) abort();
  const char* refusal = k_launch(&x, workspace, bytes, nullptr);
  for (File& file : files) {
    if (transfer(file.bytes.data(), file.device, file.bytes.size(), 2)) abort();
    std::ofstream(file.path, std::ios::binary).write(file.bytes.data(), file.bytes.size());
  }
  if (refusal) std::ofstream("refusal") << refusal;
  return refusal != nullptr;
}

int main(int count, const char** texts) { return run(count, texts); }
