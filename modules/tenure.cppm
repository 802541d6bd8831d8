/// Everything that an application needs. Plugins and back ends import the modules below instead.
export module tenure;

import tenure.c;
import tenure.communication;
import tenure.compile;
import tenure.dlpack;
import tenure.graph;

// clang-format off
// NOLINTBEGIN(misc-unused-using-decls)
export namespace tenure {

// The lifetime graph
using tenure::Handle, tenure::Owned, tenure::OwnOptions, tenure::own, tenure::Group, tenure::Owner,
    tenure::Ref, tenure::make_owner, tenure::MemoryRange, tenure::Kind, tenure::KindOptions,
    tenure::Release, tenure::Timeline, tenure::TimelineOptions, tenure::Fence, tenure::Work;

// Errors
using tenure::Error, tenure::UsageError, tenure::Unavailable, tenure::OutOfMemory,
    tenure::DeviceError, tenure::CompileError, tenure::PluginError, tenure::ErrorHandler,
    tenure::set_error_handler, tenure::report_current_exception;

// Waiting and collecting
using tenure::synchronize, tenure::wait_until_ready, tenure::wait_until_unused, tenure::collect,
    tenure::pending_bytes, tenure::set_pending_budget, tenure::unlimited,
    tenure::stop_background_collection;

// Inspection
using tenure::Hold, tenure::LiveOwner, tenure::track_owners, tenure::snapshot, tenure::leaks,
    tenure::report_leaks_at_exit, tenure::to_text, tenure::to_json, tenure::to_dot;

// Plugins
using tenure::PluginInfo, tenure::plugins, tenure::load_plugin, tenure::unload_plugin;

// Tensors
using tenure::Tensor, tenure::Layout, tenure::Dims, tenure::max_rank, tenure::DType,
    tenure::DTypeOf, tenure::dtype_of, tenure::Place, tenure::Space, tenure::MemoryOptions,
    tenure::Expectation, tenure::to_string, tenure::ImportOptions, tenure::ExportOptions,
    tenure::from_dlpack, tenure::to_dlpack, tenure::to_legacy_dlpack;
namespace dtype {
using dtype::boolean, dtype::int8, dtype::int16, dtype::int32, dtype::int64, dtype::uint8,
    dtype::uint16, dtype::uint32, dtype::uint64, dtype::float16, dtype::bfloat16, dtype::float32,
    dtype::float64, dtype::complex64, dtype::complex128;
}  // namespace dtype

// Devices and streams
using tenure::Device, tenure::DeviceProperties, tenure::Partition, tenure::Stream,
    tenure::StreamOptions, tenure::Event, tenure::EventOptions, tenure::Vocabulary,
    tenure::EnqueueOptions,
    tenure::CoreDumpSettings, tenure::core_dump_settings, tenure::set_core_dump_settings;

// Batches
using tenure::Batch, tenure::BatchOptions, tenure::BatchStatistics, tenure::DirectCauses,
    tenure::batch;

// Ordering
using tenure::reads, tenure::writes, tenure::as_is, tenure::check_races;

// Memory
using tenure::Buffer, tenure::MemoryResource, tenure::MemoryStatistics, tenure::PoolOptions,
    tenure::Allocator, tenure::AllocatorOptions, tenure::Advice, tenure::advise, tenure::prefetch;

// Kernels
using tenure::Kernel, tenure::KernelAttributes, tenure::Library, tenure::Format,
    tenure::LaunchOptions, tenure::cover,
    tenure::Dim3, tenure::Signature, tenure::Parameter,
    tenure::KernelArgument, tenure::Arguments, tenure::Binder, tenure::Unmanaged, tenure::unmanaged,
    tenure::address_of, tenure::strided, tenure::TensorMap, tenure::TensorMapOptions,
    tenure::to_kernel_argument;

// Graphs
using tenure::Graph, tenure::GraphPosition, tenure::GraphMemory, tenure::Node, tenure::NodeType,
    tenure::NodeChange, tenure::Condition, tenure::Executable, tenure::Capture,
    tenure::CaptureOptions, tenure::capture;

// Compilation
using tenure::Source, tenure::Language, tenure::Target, tenure::Header, tenure::Strings,
    tenure::CompileOptions, tenure::Code, tenure::compile, tenure::link, tenure::CompilerInfo,
    tenure::compilers, tenure::CacheOptions, tenure::CacheStatistics, tenure::cache_options,
    tenure::set_cache_options, tenure::cache_statistics, tenure::clear_cache;

// Several processes
using tenure::Communicator, tenure::CommunicatorOptions, tenure::Reduction, tenure::ExportedMemory,
    tenure::export_memory, tenure::import_memory;

// The version and the C interface
using tenure::version, tenure::to_c, tenure::from_c;

}  // namespace tenure
// NOLINTEND(misc-unused-using-decls)
// clang-format on
