# Makes a module interface look like a header to Doxygen, and keeps the numbers of its lines.

# The comment at the top describes the file, and would be given to the first declaration.
1,/^[^/]/ s,^///.*,,
/^(export )?(module|import)[ ;]/ s/.*//
s/^export //
# Doxygen cannot parse a deleted function's reason, nor a specialisation in the standard library.
/= delete \($/,/\);$/ { s/= delete \($/= delete;/; t; s/.*//; }
s/^(inline )?constexpr bool std::ranges::/bool /
# A block comment inside an example would end the documentation comment.
\,^ *///, s, ?/\*[^*]*\*/,,g
