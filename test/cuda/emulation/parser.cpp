#include "parser.h"

#include <algorithm>
#include <cctype>
#include <optional>

namespace emulation {
namespace {

const InstructionSet& instruction_set() {
  static const InstructionSet all = [] {
    InstructionSet set{{"bra", {nullptr, Flow::Branch}},
                       {"bra.uni", {nullptr, Flow::Branch}},
                       {"ret", {nullptr, Flow::Exit}},
                       {"exit", {nullptr, Flow::Exit}}};
    add_arithmetic(set);
    add_memory(set);
    add_collectives(set);
    return set;
  }();
  return all;
}

// Words, and single marks. Comments are dropped.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : text_(text) { skip_space(); }

  bool is_over() const { return text_.empty(); }
  std::string_view rest() const { return text_; }

  std::string_view peek() const {
    size_t end = 0;
    while (end < text_.size()) {
      if (std::isalnum(text_[end]) != 0 || std::strchr("_$%.", text_[end]) != nullptr) {
        ++end;
      } else if (text_.substr(end, 2) == "::") {
        end += 2;
      } else {
        break;
      }
    }
    return text_.substr(0, std::max<size_t>(end, 1));
  }

  std::string next() {
    if (is_over()) {
      throw Violation("the PTX ends too early");
    }
    std::string token(peek());
    skip(token.size());
    return token;
  }

  bool take(std::string_view token) {
    const bool is_next = peek() == token;
    skip(is_next ? token.size() : 0);
    return is_next;
  }

  void skip_past(std::string_view end) {
    const size_t place = text_.find(end);
    skip(place == std::string_view::npos ? text_.size() : place + end.size());
  }

 private:
  void skip(size_t count) {
    text_.remove_prefix(count);
    skip_space();
  }

  void skip_space() {
    while (!text_.empty() && (std::isspace(text_[0]) != 0 || text_.starts_with("//"))) {
      text_.remove_prefix(text_[0] == '/' ? std::min(text_.find('\n'), text_.size()) : 1);
    }
  }

  std::string_view text_;
};

// `.align 8 .b8 name[24]` and the like.
struct Declaration {
  explicit Declaration(Tokens& tokens) {
    while ((name = tokens.next())[0] == '.') {
      if (name == ".align") {
        alignment = std::max(alignment, std::stoul(tokens.next()));
      } else if (name.size() > 2 && std::isdigit(name[2]) != 0) {
        bytes = std::stoul(name.substr(2)) / 8;
        alignment = std::max(alignment, bytes);
      }
    }
    if (tokens.take("[")) {
      bytes *= tokens.peek() == "]" ? 0 : std::stoul(tokens.next());
      tokens.take("]");
    }
  }

  // Puts it after the first `used` bytes.
  template <class Size>
  size_t place(Size& used) const {
    const size_t offset = (used + alignment - 1) / alignment * alignment;
    used = static_cast<Size>(offset + bytes);
    return offset;
  }

  std::string name;
  size_t alignment = 1;
  size_t bytes = 1;
};

class Decoder {
 public:
  Decoder(std::string_view source, const std::map<std::string, Module::Variable>& variables,
          Kernel& kernel)
      : tokens_(source), variables_(variables), kernel_(kernel) {}

  void run() {
    read_signature();
    while (scopes_.size() > 1) {
      read_statement();
    }
    for (const auto& [place, label] : branches_) {
      kernel_.code[place].target = labels_.at(label);
    }
  }

 private:
  // A register has no slot until it is used. `%r<9>` is listed as `%r<`.
  using Scope = std::unordered_map<std::string, std::optional<int>>;

  void read_signature() {
    kernel_.name = tokens_.next();
    size_t used = 0;
    while (!tokens_.take("{")) {
      const std::string word = tokens_.next();
      if (word == ".param") {
        const Declaration parameter(tokens_);
        const size_t offset = parameter.place(used);
        kernel_.parameters.push_back({offset, parameter.bytes});
        scopes_[0][parameter.name] = constant(
            reinterpret_cast<uintptr_t>(&kernel_.arguments.at(used - 1)) + 1 - parameter.bytes);
      } else if (word == ".maxntid" || word == ".reqntid") {
        kernel_.most_threads = std::stoul(tokens_.next());
      }
    }
    scopes_.emplace_back();
  }

  void read_statement() {
    const std::string_view start = tokens_.rest();
    if (start.starts_with(".loc\t") || start.starts_with(".loc ")) {
      return tokens_.skip_past("\n");
    }
    const std::string word = tokens_.next();
    if (word == "{") {
      scopes_.emplace_back();
    } else if (word == "}") {
      scopes_.pop_back();
    } else if (tokens_.take(":")) {
      labels_[word] = static_cast<int>(kernel_.code.size());
    } else if (word[0] == '.') {
      read_directive(word);
    } else if (word != ";") {
      read_instruction(word, start.substr(0, start.find(';')));
    }
  }

  void read_directive(const std::string& word) {
    if (word == ".reg" || word == ".param") {  // A call's arguments are held as registers.
      do {
        const std::string name = Declaration(tokens_).name;
        scopes_.back()[tokens_.take("<") ? name + "<" : name];
      } while (tokens_.take(","));
    } else if (word == ".shared") {
      const Declaration array(tokens_);
      scopes_.back()[array.name] =
          constant(kStaticShared + array.place(kernel_.static_shared_bytes));
    } else if (word == ".local" && kernel_.local_bytes == 0) {
      const Declaration array(tokens_);
      kernel_.local_bytes = array.bytes;
      scopes_.back()[array.name] = kLocalMemory;
    } else if (word != ".pragma") {
      throw Violation("unknown directive " + word);
    }
    tokens_.skip_past(";");
  }

  void read_instruction(std::string opcode, std::string_view text) {
    Instruction instruction{.text = std::string(text)};
    if (opcode == "@") {
      instruction.is_negated = tokens_.take("!");
      instruction.guard = slot_of(tokens_.next());
      opcode = tokens_.next();
    }
    if (opcode.starts_with("bra")) {
      branches_.emplace_back(kernel_.code.size(), tokens_.next());
    } else if (opcode.starts_with("call")) {
      opcode = "call " + tokens_.next();
    } else if (opcode.starts_with("mov") && text.find('{') != std::string_view::npos) {
      opcode += tokens_.peek() == "{" ? " unpack" : " pack";
    }
    if (text.find('|') != std::string_view::npos) {
      opcode += " with a predicate";
    }
    const auto found = instruction_set().find(opcode);
    if (found == instruction_set().end()) {
      throw Violation("unknown instruction " + opcode);
    }
    instruction.operation = found->second;
    read_operands(instruction.operands);
    kernel_.code.push_back(std::move(instruction));
  }

  void read_operands(std::vector<int>& operands) {
    while (!tokens_.take(";")) {
      if (tokens_.take("[")) {
        operands.push_back(read_value());
        operands.push_back(tokens_.take("+") ? read_value() : constant(0));
      } else if (std::strchr(",|]{}()", tokens_.peek().at(0)) != nullptr) {
        tokens_.next();
      } else {
        operands.push_back(read_value());
      }
    }
  }

  int read_value() {
    const bool is_negative = tokens_.take("-");
    const std::string word = tokens_.next();
    if (std::isdigit(word[0]) == 0) {
      return slot_of(word);
    }
    const bool is_float = word.size() > 2 && std::strchr("fFdD", word[1]) != nullptr;
    const uint64_t bits =
        is_float ? std::stoull(word.substr(2), nullptr, 16) : std::stoull(word, nullptr, 0);
    return constant(is_negative ? -bits : bits);
  }

  int slot_of(const std::string& name) {
    const std::string family = name.substr(0, name.find_last_not_of("0123456789") + 1) + "<";
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (scope->contains(name) || scope->contains(family)) {
        std::optional<int>& slot = (*scope)[name];
        return slot ? *slot : slot.emplace(kernel_.registers++);
      }
    }
    if (!variables_.contains(name)) {
      throw Violation("unknown operand " + name);
    }
    return constant(variables_.at(name).address);
  }

  int constant(uint64_t bits) {
    const auto [place, is_new] = constants_.emplace(bits, kernel_.constants.size());
    if (is_new) {
      kernel_.constants.emplace_back().fill(bits);
    }
    return ~place->second;
  }

  Tokens tokens_;
  const std::map<std::string, Module::Variable>& variables_;
  Kernel& kernel_;
  std::vector<Scope> scopes_{{{"%tid.x", kThread},
                              {"%ntid.x", kBlockSize},
                              {"%ctaid.x", kBlock},
                              {"%nctaid.x", kGridSize},
                              {"%laneid", kLane},
                              {"_", kSink}}};
  std::unordered_map<uint64_t, int> constants_;
  std::unordered_map<std::string, int> labels_;
  std::vector<std::pair<size_t, std::string>> branches_;
};

}  // namespace

Module::Module(std::string_view ptx) {
  for (Tokens tokens(ptx); !tokens.is_over();) {
    const std::string word = tokens.next();
    if (word == ".entry") {
      sources_[std::string(tokens.peek())] = tokens.rest();
      tokens.skip_past("\n}\n");
    } else if (word == ".extern" && tokens.take(".shared")) {
      variables_[Declaration(tokens).name].address = kDynamicShared;
    } else if (word == ".global") {  // The strings of asserts.
      const Declaration array(tokens);
      Variable& variable = variables_[array.name];
      for (std::string item; (item = tokens.next()) != ";";) {
        if (std::isdigit(item[0]) != 0) {
          variable.bytes += static_cast<char>(std::stoi(item));
        }
      }
      variable.bytes.resize(array.bytes);
      variable.address = reinterpret_cast<uintptr_t>(variable.bytes.data());
    }
  }
}

Kernel& Module::kernel(const std::string& name) {
  std::unique_ptr<Kernel>& kernel = kernels_[name];
  if (kernel == nullptr) {
    auto decoded = std::make_unique<Kernel>();
    Decoder(sources_.at(name), variables_, *decoded).run();
    kernel = std::move(decoded);
  }
  return *kernel;
}

}  // namespace emulation
