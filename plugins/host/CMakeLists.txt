tenure_builtin_plugin(host SOURCES plugin.cpp)
