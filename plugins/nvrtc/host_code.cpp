#include "plugins/nvrtc/host_code.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include "modules/support/text.hpp"
#include "modules/support/tokens.hpp"
#include "plugins/nvrtc/diagnostics.hpp"
#include "plugins/nvrtc/functions.hpp"

namespace tenure::nvrtc {
namespace {

using std::string_view;

constexpr std::size_t none = string_view::npos;
/// In the survey, a comment with this text and a function's number precedes each construct that
/// NVRTC may refuse. The log quotes the comment, which identifies the function.
constexpr string_view source_mark = "/*__tenure_function ";
/// In PTX, this text and a function's number mark the body of an emptied function.
constexpr string_view ptx_mark = "// host function ";

constexpr string_view variable_advice =
    "note: Make the variable __device__ or constexpr, or pass it as an argument.";

/// NVRTC refuses `__host__` alone, even with `-default-device`.
constexpr Text unannotated{"__tenure_host_code.h", "#undef __host__\n#define __host__\n"};

std::size_t number_in(string_view text) {
  std::size_t number = none;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

/// Whether a function is constexpr or consteval. Such a function keeps its body, which a constant
/// expression may need.
bool is_constant(const Function& function) {
  return std::ranges::any_of(function.head, [](string_view word) {
    return word.find("constexpr") != none || word.find("CONSTEXPR") != none || word == "consteval";
  });
}

/// Builds an edited copy of a text. The edits must be made from front to back.
class Editor {
 public:
  explicit Editor(string_view old) : rest_(old) {}

  /// `part` is a view of the old text.
  void replace(string_view part, const std::string& with) {
    done_.append(rest_.begin(), part.begin()).append(with);
    rest_ = {part.end(), rest_.end()};
  }
  void insert_before(string_view part, const std::string& more) {
    replace(part.substr(0, 0), more);
  }
  [[nodiscard]] std::string result() const { return done_ + std::string(rest_); }

 private:
  std::string done_;
  string_view rest_;
};

/// Calls `edit(editor, function, number)` for each function that is not constexpr, and returns the
/// files that changed.
template <class Edit>
std::vector<UserFile> edited(const std::vector<UserFile>& files, const Edit& edit) {
  std::vector<UserFile> changed;
  std::size_t number = 0;
  for (const UserFile& file : files) {
    Editor editor(file.text);
    for (const Function& function : functions_in(file.text)) {
      if (!is_constant(function)) edit(editor, function, number++);
    }
    if (std::string result = editor.result(); result != file.text) {
      changed.push_back(file);
      changed.back().text = std::move(result);
    }
  }
  return changed;
}

/// Declares a twin of a function template: another template with the same specifiers. Empty if the
/// function is not a template, or if its head may not show all its specifiers.
std::string twin_of(const Function& function, const std::string& name) {
  const auto is_lower = [](unsigned char c) { return std::islower(c) != 0; };
  if (function.head[0] != "template" || std::ranges::none_of(function.name, is_lower)) return {};
  std::string specifiers;
  for (const string_view token : function.head) {
    if (token.data() == function.name.data()) break;
    if (token == "(") return {};
    specifiers += text("{} ", token);
  }
  return specifiers.ends_with(":: ") ? "" : text("{}{}();", specifiers, name);
}

/// Marks a function for the survey. NVRTC refuses only the first declaration of a host function, so
/// a lambda is added to the body, which NVRTC refuses in a later definition too. A twin exposes a
/// template that is never instantiated.
void mark(Editor& editor, const Function& function, std::size_t number) {
  const std::string comment = text("{}{}*/", source_mark, number);
  editor.insert_before(function.head[0], twin_of(function, text("{}__twin{}", comment, number)));
  editor.insert_before(function.name, " " + comment);
  editor.insert_before(function.body, text("(void){}[]{{}};", comment));
}

/// Whether a symbol of PTX could be that of a variable with this unqualified name.
bool is_symbol_of(string_view symbol, const std::string& name) {
  return symbol == name ||
         (symbol.starts_with("_ZN") && symbol.ends_with(text("{}{}E", name.size(), name)));
}

}  // namespace

HostCode::HostCode(const IncludeSearch& search, Compile compile) : compile_(std::move(compile)) {
  const std::vector<UserFile> files = user_files(search);
  std::vector<std::string> names;
  const std::vector<UserFile> marked =
      edited(files, [&](Editor& editor, const Function& function, std::size_t number) {
        names.emplace_back(function.name);
        mark(editor, function, number);
      });
  IncludeSearch survey = with_files(search, marked);
  // <cuda.h> alone has more host functions than the usual limit of 100 errors. NVIDIA does not
  // document this flag, but NVRTC 12.4, 12.9 and 13.0 accept it.
  survey.flags.emplace_back("-Xcudafe=--error_limit=1000000");
  read_survey(compile_(survey).log, names);

  emptied_ = edited(files, [&](Editor& editor, const Function& function, std::size_t number) {
    if (!functions_.contains(number)) return;
    editor.replace(function.body, text(R"(asm volatile("trap; {}{}"); __builtin_unreachable();{})",
                                       ptx_mark, number, without_code(function.body)));
  });
  device_code_ = with_files(search, emptied_);
  device_code_.texts.push_back(unannotated);
  std::vector<std::string>& flags = device_code_.flags;
  flags.insert(flags.begin(), text("--pre-include={}", unannotated.name));
  // Suppress the warnings about names that only the emptied bodies used, and about extern variables
  // that are never defined.
  flags.emplace_back("--diag-suppress=177,550,20044");
  if (std::ranges::none_of(flags, [](string_view flag) {
        return flag.ends_with("-default-device") || flag.ends_with("-default-execution-space");
      })) {
    flags.emplace_back("-default-device");
  }
}

void HostCode::read_survey(const std::string& log, const std::vector<std::string>& names) {
  // Ignore other errors here. They may be in bodies that will be emptied, and the real compile
  // reports those that remain.
  std::string warnings;
  for (const Diagnostic& each : diagnostics_in(log)) {
    if (each.is_fatal()) {
      refusal_ = warnings.append(each.whole);
      return;
    }
    if (each.says("#warning")) warnings += text("{}\n\n", each.whole);
    if (each.says("cannot be directly") && each.says("a host ") && !refusal_) {
      refusal_ = text("{}: error{}\n{}", each.place, each.message.substr(each.message.find(':')),
                      variable_advice);
    }
    if (!each.is_of_host_code()) continue;
    const std::size_t at = each.before.rfind(source_mark);
    if (each.says("host variable")) {
      variables_.push_back({std::string(support::first_word(each.after)), std::string(each.place)});
    } else if (at != none && each.before.find(';', at) == none) {
      const std::size_t number = number_in(each.before.substr(at + source_mark.size()));
      if (number < names.size())
        functions_.try_emplace(number, names[number], std::string(each.place));
    }
  }
  for (const auto& [number, function] : functions_) {
    if (function.name != "main" || refusal_) continue;
    refusal_ = text("{}: error: NVRTC cannot compile a program's main\nnote: Put main {}.",
                    function.place, how_to_guard);
  }
}

std::optional<std::string> HostCode::misuse(const std::string& ptx) const {
  if ((functions_.empty() && variables_.empty()) || (!ptx.empty() && !first_use(ptx))) return {};
  // Code for debugging or linking keeps functions that no kernel calls, so check a trial compile.
  return first_use(compile_(device_code_).ptx);
}

std::optional<std::string> HostCode::first_use(const std::string& ptx) const {
  if (const std::size_t at = ptx.find(ptx_mark); at != none) {
    const auto called = functions_.find(number_in(string_view(ptx).substr(at + ptx_mark.size())));
    if (called != functions_.end()) {
      return text(
          "{}: error: device code calls the host function \"{}\"\nnote: Mark it __device__.",
          called->second.place, called->second.name);
    }
  }
  // The survey cannot see a use in a function that keeps its body.
  constexpr string_view declaration = ".global .align ";
  for (std::size_t at = ptx.find(declaration); at != none; at = ptx.find(declaration, at + 1)) {
    const std::size_t type = ptx.find(" .", at + declaration.size());
    const string_view symbol =
        support::first_word(string_view(ptx).substr(ptx.find(' ', type + 1) + 1));
    const auto variable = std::ranges::find_if(
        variables_, [&](const Entity& each) { return is_symbol_of(symbol, each.name); });
    if (variable == variables_.end()) continue;
    for (const std::string& operand :
         {text("[{}]", symbol), text("[{}+", symbol), text(", {};", symbol)}) {
      if (ptx.find(operand) == none) continue;
      return text("{}: error: device code uses the host variable \"{}\"\n{}", variable->place,
                  variable->name, variable_advice);
    }
  }
  return {};
}

}  // namespace tenure::nvrtc
