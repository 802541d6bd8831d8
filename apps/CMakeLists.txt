add_subdirectory(tenure)
if(TENURE_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
