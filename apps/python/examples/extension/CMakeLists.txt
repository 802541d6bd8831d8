# A Python extension on Tenure. This folder also builds by itself, against an installed Tenure.
cmake_minimum_required(VERSION 3.30)
project(fused_extension LANGUAGES CXX)

if(NOT TARGET tenure::tenure)
  find_package(tenure REQUIRED)
  find_package(dlpack REQUIRED)
  link_libraries(dlpack::dlpack)
endif()
find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.SABIModule)

Python_add_library(fused_extension MODULE USE_SABI 3.12 WITH_SOABI fused_extension.cpp)
target_link_libraries(fused_extension PRIVATE tenure::tenure)
