/// Export and import, within one process. The Python tests cross between several.
#include <fcntl.h>
#include <unistd.h>

#include "tests/support/cuda.hpp"

namespace tenure::test {
namespace {

using Sharing = CudaTest;

long open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

TEST_F(Sharing, AnImportIsTheSameMemoryAndOutlivesTheExportersDrop) {
  const Probe probe;
  Buffer made = probe.watch(device.shareable_memory().allocate(2 * n * sizeof(int)));
  stream.fill(made, 1);
  ExportedMemory exported = export_memory(made.view({2, n}, dtype::int32).select(0, 1));
  EXPECT_EQ(exported.bytes, made.size());
  EXPECT_EQ(exported.offset, n * sizeof(int));
  EXPECT_EQ(fcntl(*exported.descriptor, F_GETFD), FD_CLOEXEC);
  Buffer same = import_memory(device, *exported.descriptor, exported.bytes);
  stream.fill(same.subbuffer(0, exported.offset), 2);
  EXPECT_EQ(read(made), (Ints{2, 2, 2, 2, 1, 1, 1, 1}));

  exported = export_memory(same);  // It can be passed on.
  made = same = {};
  EXPECT_TRUE(probe.released());
  synchronize();
  EXPECT_EQ(device.shareable_memory().statistics().used_bytes, 0U);
  stream.fill(device.shareable_memory().allocate(exported.bytes), 0);
  EXPECT_EQ(read(import_memory(device, *exported.descriptor, exported.bytes)),
            (Ints{2, 2, 2, 2, 1, 1, 1, 1}));
}

Buffer import_of(const Device& device, const ExportedMemory& exported) {
  return import_memory(device, *exported.descriptor, exported.bytes);
}

TEST_F(Sharing, AnAllocationHasOneMappingAndOneDescriptorHoweverOftenItArrives) {
  Buffer made = device.shareable_memory().allocate(4096);
  const ExportedMemory first = export_memory(made);
  const ExportedMemory second = export_memory(made.subbuffer(16, 16));
  const ExportedMemory other = export_memory(device.shareable_memory().allocate(4096));
  EXPECT_EQ(import_of(device, second).data(), made.data());
  EXPECT_EQ(import_of(device, second).owner(), made.owner());
  made = {};
  synchronize();

  const Buffer whole = import_of(device, first);
  const long before = open_descriptors();
  std::vector<Buffer> again(50);
  for (Buffer& each : again) each = import_of(device, second);
  again.push_back(import_of(device, export_memory(whole)));
  EXPECT_EQ(std::ranges::count(again, whole.data(), &Buffer::data), 51);
  EXPECT_EQ(std::ranges::count(again, whole.owner(), &Buffer::owner), 51);
  EXPECT_LE(open_descriptors(), before);
  EXPECT_NE(import_of(device, other).data(), whole.data());
  EXPECT_TRUE(refuses([&] { return import_memory(device, *first.descriptor, 8 * mebibyte); },
                      {"not of 8388608 bytes"}));
}

TEST_F(Sharing, OrderedStreamsOrderTheImportsOfOneAllocation) {
  const Stream writer = device.create_stream({.ordered = true});
  const Stream reader = device.create_stream({.ordered = true});
  for (const bool first_is_dropped : {false, true}) {
    Buffer made = device.shareable_memory().allocate(sizeof(int));
    stream.fill(made, 1);
    const ExportedMemory exported = export_memory(std::exchange(made, {}));
    const Buffer seen = ints({0});
    synchronize();

    Buffer first = import_of(device, exported);
    Gate gate(writer);
    writer.fill(first, 2);
    if (first_is_dropped) first = {};
    const Buffer second = import_of(device, exported);
    reader.copy(seen, second);
    settle();
    EXPECT_FALSE(reader.done());
    gate.open();
    synchronize();
    EXPECT_EQ(read(seen), Ints{2});
    EXPECT_EQ(read(second), Ints{2});
  }
}

TEST_F(Sharing, AnExportWaitsForWorkOnAnEarlierImportThatWasDropped) {
  const ExportedMemory exported = export_memory(device.shareable_memory().allocate(sizeof(int)));
  Gate gate(stream);
  stream.fill(import_of(device, exported), 2);
  auto exporting =
      std::async(std::launch::async, [&] { return export_memory(import_of(device, exported)); });
  EXPECT_EQ(exporting.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  gate.open();
  EXPECT_EQ(read(import_of(device, exporting.get())), Ints{2});
}

using CheckedSharing = CheckedTest;

TEST_F(CheckedSharing, ARaceBetweenTwoImportsOfOneAllocationIsReported) {
  const ExportedMemory exported = export_memory(device.shareable_memory().allocate(sizeof(int)));
  synchronize();
  const Buffer first = import_of(device, exported);
  const Buffer second = import_of(device, exported);
  stream.fill(first, 1);
  device.create_stream().fill(second, 2);
  EXPECT_TRUE(reported({"a fill"}));
}

TEST_F(Sharing, AnExportWaitsForItsOwnWorkByAnyRouteAndForNoOther) {
  const Buffer made = device.shareable_memory().allocate(n * sizeof(int));
  const Executable replay = capture(stream, [&] { stream.fill(made, 7); }).instantiate();
  const Stream side = device.create_stream();
  const Stream unrelated = device.create_stream();
  Gate other(unrelated);
  Gate gate(side);
  side.launch(replay);
  auto exporting = std::async(std::launch::async, [&] { return export_memory(made); });
  EXPECT_EQ(exporting.wait_for(std::chrono::milliseconds(30)), std::future_status::timeout);
  gate.open();
  const ExportedMemory exported = exporting.get();
  other.open();
  EXPECT_EQ(read(import_memory(device, *exported.descriptor, exported.bytes)), Ints(n, 7));
}

TEST_F(Sharing, ABadDescriptorOrSizeIsRefusedAndNothingIsLeft) {
  const auto attempt = [&] {
    const ExportedMemory exported = export_memory(device.shareable_memory().allocate(4 * mebibyte));
    const auto refused = [&](int descriptor, std::size_t bytes,
                             std::initializer_list<std::string_view> words) {
      return refuses([&] { return import_memory(device, descriptor, bytes); }, words);
    };
    const int file = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    EXPECT_TRUE(refused(file, mebibyte, {"not of GPU memory"}));
    close(file);
    EXPECT_TRUE(refused(-1, mebibyte, {"-1 is no open descriptor"}));
    EXPECT_TRUE(refused(*exported.descriptor, 8 * mebibyte, {"not of 8388608 bytes"}));
    EXPECT_TRUE(refused(*exported.descriptor, 0, {"size is 0"}));
    EXPECT_TRUE(refused(*exported.descriptor, unlimited, {"size is"}));
    if (Device::cuda_count() > 1) {
      EXPECT_TRUE(refuses(
          [&] { return import_memory(Device::cuda(1), *exported.descriptor, exported.bytes); },
          {"it is on cuda:0"}));
    }
  };
  attempt();  // The driver opens some files of its own at first.
  synchronize();
  const long before = open_descriptors();
  attempt();
  EXPECT_TRUE(eventually([&] { return open_descriptors() <= before; }));

  EXPECT_TRUE(refuses([&] { return export_memory(stream.allocate(4)); }, {"shareable_memory"}));
  EXPECT_TRUE(
      refuses([&] { return export_memory(device.shareable_memory().allocate(0)); }, {"no bytes"}));
  EXPECT_TRUE(refuses([&] { return export_memory(Buffer()); }, {"empty"}));
  EXPECT_TRUE(refuses([&] { return Device::host().shareable_memory(); }, {"needs a GPU"}));
}

}  // namespace
}  // namespace tenure::test
