// Replaces each of torch's CUDA kernels with its CPU kernel, which runs on the bytes behind the device pointers.
//
// Allocation, views, .item() and copies to and from the host remain torch's own CUDA code. This is the only file that
// is built against torch. cudart.c loads it when CUDA starts.
#include "launch.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <set>
#include <torch/library.h>

namespace simgpu {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;

// These operators launch no kernel themselves, so they keep torch's CUDA code. copy_ has a replacement of its own.
const std::set<std::string> NOT_REPLACED = {
    "aten::_efficientzerotensor", "aten::_fused_sdp_choice", "aten::_local_scalar_dense", "aten::_pin_memory",
    "aten::copy_",                "aten::empty",             "aten::empty_strided",       "aten::is_pinned",
    "aten::is_set_to",            "aten::record_stream",     "aten::resize_",             "aten::set_",
};

StreamHandle stream_on(c10::Device device) {
    return {device.index(), c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device).native_handle()};
}

// From the tensor's first element to its last.
Range range_of(const Tensor &tensor) {
    const char *storage = static_cast<const char *>(tensor.storage().data());
    size_t size = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    return {storage + tensor.storage_offset() * tensor.itemsize(), size};
}

// A CPU tensor over the bytes of a device tensor.
Tensor host_view(const Tensor &tensor) {
    at::DataPtr bytes(device_bytes(tensor.storage().data()), at::kCPU);
    c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(bytes),
                         c10::GetCPUAllocator(), /*resizable=*/true);
    c10::DispatchKeySet keys(DispatchKey::CPU);
    Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    view._set_conj(tensor.is_conj());
    view._set_neg(tensor.is_neg());
    return view;
}

void fill_from_host(const Tensor &on_device, const Tensor &on_host) {
    Tensor view = host_view(on_device);
    at::native::copy_(view, on_host, false);
}

IValue map_tensors(const IValue &value, const std::function<Tensor(const Tensor &)> &change) {
    if (value.isTensor())
        return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
    if (!value.isList())
        return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const IValue &element : value.toListRef())
        list.push_back(map_tensors(element, change));
    return list;
}

// While it lives, the CPU kernel draws numbers that depend only on the CUDA generator's seed and offset.
// The offset moves on, and the CPU's own random state stays as it was.
class DeviceRandomness {
  public:
    // `argument` is the operator's generator, or null if it takes none.
    DeviceRandomness(c10::Device device, IValue *argument) {
        bool given = argument && !argument->isNone();
        at::Generator gpu = given ? argument->toGenerator() : at::globalContext().defaultGenerator(device);
        TORCH_CHECK(gpu.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
                    gpu.device().type(), "'");
        // The weights that tests/stored recorded on the rig depend on this formula.
        uint64_t seed = (gpu.current_seed() * 0x9e3779b97f4a7c15 + gpu.get_offset() + 1) * 0xbf58476d1ce4e5b9 >> 32;
        gpu.set_offset(gpu.get_offset() + 4); // Torch accepts only multiples of 4.
        if (argument) {
            *argument = at::detail::createCPUGenerator(seed);
        } else {
            cpu_state_ = cpu_.get_state();
            cpu_.set_current_seed(seed);
        }
    }

    ~DeviceRandomness() {
        if (cpu_state_.defined())
            cpu_.set_state(cpu_state_);
    }

  private:
    at::Generator cpu_ = at::detail::getDefaultCPUGenerator();
    Tensor cpu_state_;
};

// One call of an operator. Its arguments are on top of the stack, where its results take their place.
class KernelCall {
  public:
    KernelCall(const c10::OperatorHandle &op, torch::jit::Stack &stack)
        : op_(op), name_(op.schema().name()), stack_(stack) {}

    void run() {
        move_arguments_to_host();
        c10::DeviceGuard guard(device_.value_or(at::kCUDA));
        device_ = guard.current_device();
        StreamHandle stream = stream_on(*device_);

        begin_kernel(stream, name_, used_);
        run_cpu_kernel();
        adopt_resized_outputs();
        move_results_to_device();
        end_kernel(stream, name_, written_);
        if (host_needs_the_result())
            synchronize_stream(stream);
    }

  private:
    struct Operand {
        Tensor on_device;
        Tensor on_host;
        bool is_written;
    };

    bool name_has(const char *part) const { return name_.find(part) != std::string::npos; }

    static bool is_written(const c10::Argument &argument) {
        return argument.alias_info() && argument.alias_info()->isWrite();
    }

    bool is_index(const c10::Argument &argument) const { return argument.name() == "indices" && name_has("index"); }

    // Where a CUDA kernel accepts a CPU tensor.
    bool may_be_on_host(const c10::Argument &argument, bool in_list, const Tensor &tensor) const {
        bool foreach = name_has("_foreach");
        if (is_index(argument) || name_has("_foreach_copy") || (foreach && argument.name() == "scalars"))
            return true;
        return tensor.dim() == 0 && !is_written(argument) && (foreach || !in_list);
    }

    // As for nonzero(), or for indexing with a mask, where the host must learn the shape.
    bool host_needs_the_result() const {
        if (name_ == "aten::index")
            return has_mask_;
        return op_.hasTag(at::Tag::data_dependent_output) || op_.hasTag(at::Tag::dynamic_output_shape);
    }

    void move_arguments_to_host() {
        const std::vector<c10::Argument> &arguments = op_.schema().arguments();
        IValue *values = stack_.data() + stack_.size() - arguments.size();
        for (size_t i = 0; i < arguments.size(); i++) {
            IValue &value = values[i];
            if (arguments[i].name() == "generator")
                generator_ = &value;
            if (value.isDevice()) {
                device_ = value.toDevice();
                value = c10::Device(at::kCPU);
            }
            bool in_list = value.isList();
            value = map_tensors(value, [&](const Tensor &tensor) { return to_host(arguments[i], in_list, tensor); });
        }
    }

    Tensor to_host(const c10::Argument &argument, bool in_list, const Tensor &tensor) {
        constexpr const char *MIXED = "Expected all tensors to be on the same device, but found at least two devices, ";
        has_mask_ |= is_index(argument) && tensor.scalar_type() == at::kBool;
        if (!tensor.is_cuda()) {
            TORCH_CHECK(may_be_on_host(argument, in_list, tensor), MIXED, "cuda and cpu! (simgpu: ", argument.name(),
                        " of ", name_, ")");
            return tensor;
        }
        TORCH_CHECK(!device_ || *device_ == tensor.device(), MIXED, *device_, " and ", tensor.device(), "!");
        device_ = tensor.device();
        used_.push_back(range_of(tensor));
        // Batch normalization updates its running statistics, although its schema does not say so.
        bool written = is_written(argument) || argument.name().starts_with("running_");
        for (Operand &operand : operands_) {
            if (operand.on_device.is_same(tensor)) {
                operand.is_written |= written;
                return operand.on_host;
            }
        }
        operands_.push_back({tensor, host_view(tensor), written});
        return operands_.back().on_host;
    }

    void run_cpu_kernel() {
        std::optional<DeviceRandomness> randomness;
        if (op_.hasTag(at::Tag::nondeterministic_seeded))
            randomness.emplace(*device_, generator_);
        c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                          c10::autocast_dispatch_keyset);
        op_.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack_);
    }

    // A kernel may resize an `out` tensor. If that needed more room, the result now lies in ordinary host memory.
    void adopt_resized_outputs() {
        for (auto &[on_device, on_host, is_written] : operands_) {
            bool reallocated = on_host.storage().data() != device_bytes(on_device.storage().data());
            if (reallocated)
                on_device.resize_({int64_t(on_host.storage().nbytes() / on_host.itemsize()) - on_device.storage_offset()});
            if (on_host.sizes() != on_device.sizes() || on_host.strides() != on_device.strides())
                on_device.unsafeGetTensorImpl()->set_sizes_and_strides(on_host.sizes(), on_host.strides());
            if (reallocated) {
                begin_kernel(stream_on(*device_), name_, {}); // resize_ may have queued a copy of the old bytes.
                fill_from_host(on_device, on_host);
            }
            if (is_written)
                written_.push_back(range_of(on_device));
        }
    }

    void move_results_to_device() {
        for (size_t i = stack_.size() - op_.schema().returns().size(); i < stack_.size(); i++)
            stack_[i] = map_tensors(stack_[i], [&](const Tensor &result) { return to_device(result); });
    }

    Tensor to_device(const Tensor &result) {
        for (const Operand &operand : operands_)
            if (operand.on_host.is_same(result))
                return operand.on_device;
        Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
        Tensor on_device = at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(*device_));
        fill_from_host(on_device, dense);
        written_.push_back(range_of(on_device));
        return on_device;
    }

    const c10::OperatorHandle &op_;
    const std::string &name_;
    torch::jit::Stack &stack_;
    std::optional<c10::Device> device_;
    IValue *generator_ = nullptr;
    bool has_mask_ = false;
    std::vector<Operand> operands_;
    std::vector<Range> used_, written_;
};

void run_on_cpu(const c10::OperatorHandle &op, torch::jit::Stack *stack) { KernelCall(op, *stack).run(); }

// As in torch, a copy between two GPUs runs on the source's stream, and the two streams wait for each other.
Tensor &copy(Tensor &to, const Tensor &from, bool non_blocking) {
    if (!to.is_cuda() || !from.is_cuda())
        return at::native::copy_(to, from, non_blocking);
    StreamHandle source = stream_on(from.device()), destination = stream_on(to.device());
    bool crosses = from.device() != to.device();
    if (crosses)
        order_streams(destination, source);
    begin_kernel(source, "aten::copy_", {range_of(from), range_of(to)});
    fill_from_host(to, host_view(from));
    end_kernel(source, "aten::copy_", {range_of(to)});
    if (crosses)
        order_streams(source, destination);
    return to;
}

bool launches_a_kernel(const c10::OperatorHandle &op) {
    const std::string &name = op.schema().name();
    const std::vector<c10::Argument> &results = op.schema().returns();
    bool is_view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
    return name.starts_with("aten::") && !NOT_REPLACED.contains(name) && !is_view &&
           op.hasKernelForDispatchKey(DispatchKey::CUDA);
}

// Torch warns when a kernel is replaced.
struct IgnoreWarnings : c10::WarningHandler {
    void process(const c10::Warning &) override {}
};

} // namespace

extern "C" void simgpu_replace_kernels() {
    IgnoreWarnings ignore;
    c10::WarningUtils::WarningHandlerGuard guard(&ignore);
    // The replacements last as long as this object, so it is never deleted.
    auto *library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
    c10::Dispatcher &dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName &name : dispatcher.getAllOpNames()) {
        std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
        if (op && launches_a_kernel(*op))
            library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
    }
    library->impl("copy_", TORCH_FN(copy));
    current_stream = [] { return stream_on(c10::impl::VirtualGuardImpl(at::kCUDA).getDevice()); };

    // cuDNN and fused attention have no CPU kernels.
    at::Context &context = at::globalContext();
    context.setUserEnabledCuDNN(false);
    context.setSDPUseFlash(false);
    context.setSDPUseMemEfficient(false);
    context.setSDPUseCuDNN(false);
}

} // namespace simgpu
