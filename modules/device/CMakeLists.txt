tenure_module(
  INTERFACE device.cppm arguments.cppm backend.cppm buffer.cppm command.cppm event.cppm handle.cppm
            kernel.cppm memory.cppm signature.cppm stream.cppm vocabulary.cppm
  SOURCES arguments.cpp backend.cpp buffer.cpp device.cpp event.cpp kernel.cpp launch.cpp memory.cpp
          stream.cpp transfer.cpp)
