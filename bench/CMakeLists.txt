find_package(benchmark REQUIRED)

add_library(tenure_bench_support STATIC main.cpp paired.cpp raw.cpp)
target_link_libraries(tenure_bench_support PUBLIC tenure tenure_support tenure_cuda_headers
                      tenure_dlpack_headers benchmark::benchmark)

# Builds bench/<name>_bench from <name>.cpp.
function(tenure_bench name)
  add_executable(${name}_bench ${name}.cpp ${ARGN})
  target_link_libraries(${name}_bench PRIVATE tenure_bench_support)
  add_dependencies(${name}_bench tenure_plugins)
  tenure_bundle(${name}_bench bench)
endfunction()

tenure_bench(import)
tenure_bench(launch)
