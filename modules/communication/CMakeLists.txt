tenure_module(INTERFACE communication.cppm
              SOURCES communicator.cpp group.cpp launcher.cpp rendezvous.cpp)
# A program may have its own Asio, of another version, so this copy exports no symbol.
# The rendezvous runs once for each communicator, so it is optimised for size.
set_source_files_properties(rendezvous.cpp TARGET_DIRECTORY tenure PROPERTIES COMPILE_OPTIONS
                            "-fvisibility=hidden;-DBOOST_ASIO_DISABLE_VISIBILITY;-Os")
