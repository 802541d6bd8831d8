file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
tenure_module(
  INTERFACE core.cppm error.cppm observer.cppm collector/collection.cppm lifetime/handle.cppm
            lifetime/owner.cppm lifetime/thread.cppm timeline/stamps.cppm timeline/timeline.cppm
            timeline/track.cppm
  INTERNAL collector/collector.cppm lifetime/release.cppm
  SOURCES ${sources})
