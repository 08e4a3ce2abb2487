// Stands in for a local AMD GPU, of which TVM asks one thing as it compiles: how many threads a
// block may have. It runs nothing.
#include <tvm/ffi/reflection/registry.h>
#include <tvm/runtime/device_api.h>

namespace {

bool present = false;

struct Stub final : tvm::runtime::DeviceAPI {
  void GetAttr(tvm::Device, tvm::runtime::DeviceAttrKind kind, tvm::ffi::Any* answer) final {
    if (kind == tvm::runtime::kExist) *answer = int(present);
    if (kind == tvm::runtime::kMaxThreadsPerBlock) *answer = 1024;
  }
  void SetDevice(tvm::Device) final {}
  void* AllocDataSpace(tvm::Device, size_t, size_t, DLDataType) final { return nullptr; }
  void FreeDataSpace(tvm::Device, void*) final {}
  void StreamSync(tvm::Device, TVMStreamHandle) final {}
};

}  // namespace

extern "C" void install() {
  static Stub stub;
  tvm::ffi::reflection::GlobalDef().def("device_api.rocm", [] { return static_cast<void*>(&stub); });
}

extern "C" void set_present(int value) { present = value; }
