add_subdirectory(driver)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tenure_builtin_plugin(cuda SOURCES ${sources} LIBRARIES tenure_cuda_driver)
target_sources(tenure_plugin_cuda PRIVATE FILE_SET CXX_MODULES FILES cuda.cppm)
tenure_optimise_whole(tenure_plugin_cuda)
