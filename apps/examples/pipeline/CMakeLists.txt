# The stages are a library, because the benchmarks use them too.
add_library(pipeline_stages STATIC pipeline.cpp)
target_link_libraries(pipeline_stages PUBLIC tenure tenure_support)

tenure_example(pipeline main.cpp)
target_link_libraries(pipeline PRIVATE pipeline_stages)
