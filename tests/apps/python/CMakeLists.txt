if(NOT TENURE_BUILD_PYTHON)
  return()
endif()

# ./dev test names an interpreter that has PyTorch. With another, the tests that need it are skipped.
set(python sh -c [[exec "${TENURE_TEST_PYTHON:-$0}" "$@"]] ${TENURE_PYTHON})
set(pytest ${python} -B -m pytest -q -ra -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
set(path PYTHONPATH=${PROJECT_BINARY_DIR}/python:${PROJECT_SOURCE_DIR}/apps/python/examples)
add_test(NAME python COMMAND ${pytest})
add_test(NAME sim.python COMMAND ${pytest})
set_tests_properties(python PROPERTIES TIMEOUT 300 ENVIRONMENT ${path})
set_tests_properties(sim.python PROPERTIES TIMEOUT 300
                     ENVIRONMENT "${path};${simulated}")

# If this fails, run ./dev stubs.
add_test(NAME python.stubs WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/apps/python
         COMMAND sh -c [["$0" -B stubs/generate.py | diff tenure/_tenure.pyi -]] ${TENURE_PYTHON})
set_tests_properties(python.stubs PROPERTIES ENVIRONMENT ${path})

# Configures the package with an interpreter that says it is free-threaded.
set(free_threaded ${CMAKE_CURRENT_BINARY_DIR}/free_threaded)
file(CONFIGURE OUTPUT ${free_threaded}/sitecustomize.py CONTENT [[
import sysconfig
sysconfig.get_config_vars()["Py_GIL_DISABLED"] = 1
]])
file(CONFIGURE OUTPUT ${free_threaded}/CMakeLists.txt CONTENT [[
cmake_minimum_required(VERSION 3.30)
project(free_threaded NONE)
add_subdirectory("@PROJECT_SOURCE_DIR@/apps/python" package)
]])
add_test(NAME python.refuses_free_threading
         COMMAND ${CMAKE_COMMAND} --fresh -S ${free_threaded} -B ${free_threaded}/build
                 -G ${CMAKE_GENERATOR} -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}
                 -DTENURE_BUILD_PYTHON=ON -DPython_EXECUTABLE=${TENURE_PYTHON})
set_tests_properties(python.refuses_free_threading PROPERTIES ENVIRONMENT PYTHONPATH=${free_threaded}
                     PASS_REGULAR_EXPRESSION "Free-threaded Python is not supported")
