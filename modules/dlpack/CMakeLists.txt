tenure_module(INTERFACE dlpack.cppm SOURCES dlpack.cpp)
target_link_libraries(tenure PRIVATE $<BUILD_LOCAL_INTERFACE:tenure_dlpack_headers>)
