tenure_builtin_plugin(nvjitlink SOURCES plugin.cpp
                      LIBRARIES tenure_toolkit tenure_nvjitlink_headers)
