// Stand-ins for the tensors that Inductor's wrapper allocates and views between its kernels.
// They are plain addresses and strides, so the compiler folds nearly all of that work away.
#include <memory>
#include <string>
#include <vector>

namespace canter {

constexpr int cached_torch_device_type_cpu = 0;
constexpr int cached_torch_dtype_bool = 1, cached_torch_dtype_uint8 = 1, cached_torch_dtype_int8 = 1;
constexpr int cached_torch_dtype_int16 = 2, cached_torch_dtype_int32 = 4, cached_torch_dtype_int64 = 8;
constexpr int cached_torch_dtype_float32 = 4, cached_torch_dtype_float64 = 8;

struct View {
  char* data;
  int64_t item;  // bytes
  int64_t axes;
  const int64_t *sizes, *strides;
  void* data_ptr() const { return data; }
  void reset() const {}
  int64_t stride(int64_t axis) const { return axis < 0 || sizes[axis] == 1 ? 0 : strides[axis]; }
  Matrix matrix() const { return {(float*)data, strides[0], strides[1]}; }
  Matrix broadcast() const { return {(float*)data, stride(axes - 2), stride(axes - 1)}; }
};
using AtenTensorHandle = View;
using RAIIAtenTensorHandle = View;

// Every call allocates the same sizes in the same order, so the memory is kept from call to call.
struct alignas(64) Line { char bytes[64]; };
static thread_local std::vector<std::unique_ptr<Line[]>> blocks;
static thread_local size_t taken;

static void aoti_torch_empty_strided(
    int64_t axes, const int64_t* sizes, const int64_t* strides, int item, int, int, View* out) {
  if (taken == blocks.size()) {
    int64_t last = 0;
    for (int64_t i = 0; i < axes; ++i) last += std::max<int64_t>(sizes[i] - 1, 0) * strides[i];
    blocks.emplace_back(new Line[last * item / sizeof(Line) + 1]);
  }
  *out = {blocks[taken++][0].bytes, item, axes, sizes, strides};
}

static inline View reinterpret_tensor_wrapper(
    View base, int64_t axes, const int64_t* sizes, const int64_t* strides, int64_t offset) {
  return {base.data + offset * base.item, base.item, axes, sizes, strides};
}

static inline View wrap_with_raii_handle_if_needed(View view) { return view; }
static inline void aoti_torch_new_tensor_handle(View view, View* out) { *out = view; }

static void aoti_torch_cpu_mm_out(View c, View a, View b) {
  multiply(c.matrix(), {}, a.matrix(), b.matrix(), c.sizes[0], c.sizes[1], a.sizes[1]);
}

static void aoti_torch_cpu_addmm_out(View c, View bias, View a, View b, double beta, double alpha) {
  TORCH_CHECK(beta == 1 && alpha == 1, "a scaled product should have been rewritten");
  multiply(c.matrix(), bias.broadcast(), a.matrix(), b.matrix(), c.sizes[0], c.sizes[1], a.sizes[1]);
}

static void step(const std::vector<View>& inputs);

}  // namespace canter

// Returns an error's text, or null.
extern "C" const char* canter_step(char** addresses) {
  static thread_local std::string failure;
  static thread_local std::vector<canter::View> inputs = {INPUTS};
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i].data = addresses[i];
  canter::taken = 0;
  try {
    canter::step(inputs);
    return nullptr;
  } catch (const std::exception& error) {
    return (failure = error.what()).c_str();
  }
}
