# Private helpers, linked into each binary that needs them.
add_library(tenure_support STATIC background.cpp compatibility.cpp coverage.cpp paths.cpp text.cpp
            tokens.cpp walk.cpp)
set_target_properties(tenure_support PROPERTIES CXX_VISIBILITY_PRESET hidden CXX_SCAN_FOR_MODULES OFF)
target_include_directories(tenure_support PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(tenure_support SYSTEM PUBLIC
                           $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(tenure_support PUBLIC tenure_boost_headers Threads::Threads ${CMAKE_DL_LIBS})

# python_path.cpp has state that all binaries must share, so it goes into the core library alone.
target_sources(tenure PRIVATE python_path.cpp)
