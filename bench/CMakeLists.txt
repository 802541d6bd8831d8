find_package(benchmark REQUIRED)

add_library(tenure_bench_support STATIC main.cpp paired.cpp raw.cpp)
target_link_libraries(tenure_bench_support PUBLIC tenure tenure_support tenure_cuda_headers
                      tenure_dlpack_headers benchmark::benchmark)

file(GLOB programs RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *_bench.cpp)
list(TRANSFORM programs REPLACE "\\.cpp$" "")
foreach(program IN LISTS programs)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE tenure_bench_support)
  add_dependencies(${program} tenure_plugins)
  tenure_bundle(${program} bench)
endforeach()

tenure_add_folders()
