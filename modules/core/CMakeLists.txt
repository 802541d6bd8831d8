tenure_module(
  INTERFACE core.cppm collection.cppm error.cppm group.cppm handle.cppm inspection.cppm kind.cppm
            own.cppm owner.cppm thread.cppm timeline.cppm
  INTERNAL internal.cppm
  SOURCES blocks.cpp clock.cpp collector.cpp error.cpp group.cpp inspection.cpp kind.cpp ledger.cpp owner.cpp
          owner_list.cpp release.cpp report.cpp stamps.cpp timeline.cpp)
