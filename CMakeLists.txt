cmake_minimum_required(VERSION 3.30)
project(tenure VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "GPU resources that live until their last use has finished")

option(TENURE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(TENURE_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(TENURE_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(TENURE_WARNINGS_AS_ERRORS "Fail on any compiler warning" OFF)

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)
include(cmake/TenurePlugin.cmake)

if(TENURE_BUILD_TESTS)
  enable_testing()
endif()

add_subdirectory(support)
add_subdirectory(modules)
add_subdirectory(plugins)
add_subdirectory(apps)
if(TENURE_BUILD_TESTS)
  add_subdirectory(tests)
endif()
if(TENURE_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
include(cmake/Package.cmake)
