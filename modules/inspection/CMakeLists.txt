tenure_module(INTERFACE inspection.cppm SOURCES report.cpp snapshot.cpp tracing.cpp)
target_link_libraries(tenure PRIVATE $<BUILD_LOCAL_INTERFACE:tenure_json_headers>)
