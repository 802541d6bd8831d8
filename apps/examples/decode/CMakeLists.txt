# The decoder is a library, because the benchmarks use it too.
add_library(decoder STATIC decoder.cpp model.cpp)
tenure_quote_kernels(decoder)
target_link_libraries(decoder PUBLIC tenure tenure_support)

tenure_example(decode main.cpp reference.cpp)
target_link_libraries(decode PRIVATE decoder)
