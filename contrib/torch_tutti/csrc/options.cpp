#include "options.hpp"

#include "team.hpp"

namespace torch_tutti
{
namespace
{

// By the rules of ASCII: in a Turkish locale, the lower case of I is not i.
std::string lower_case(std::string text)
{
    for (char &letter : text)
        if (letter >= 'A' && letter <= 'Z')
            letter = static_cast<char>(letter - 'A' + 'a');
    return text;
}

} // namespace

Options::Options()
    : c10d::Backend::Options("tutti"),
      record_stacks(c10d::getCvarBool({"TORCH_TUTTI_STACKS"}, false)),
      on_failure(c10d::getCvarString({"TORCH_TUTTI_ON_FAILURE"}, "auto"))
{
}

c10::intrusive_ptr<c10d::Backend::Options> Options::clone() const
{
    return c10::make_intrusive<Options>(*this);
}

Options Options::inherited(const c10::intrusive_ptr<c10d::Backend::Options> &given) const
{
    const auto *own = dynamic_cast<const Options *>(given.get());
    Options options = own ? *own : *this;
    if (given) {
        options.timeout = given->timeout;
        options.group_name = given->group_name;
    }
    if (options.policy() == OnFailure::AUTO)
        options.on_failure = on_failure;
    options.record_stacks |= record_stacks;
    options.arithmetic = options.arithmetic.within(arithmetic);
    return options;
}

OnFailure Options::policy() const
{
    std::string name = lower_case(on_failure);
    if (name == "raise")
        return OnFailure::RAISE;
    if (name == "exit")
        return OnFailure::EXIT;
    TORCH_CHECK_VALUE(name == "auto" || name.empty(), "on_failure (TORCH_TUTTI_ON_FAILURE) is \"",
                      on_failure, "\"; expected auto, exit or raise");
    return OnFailure::AUTO;
}

std::chrono::milliseconds Options::own_timeout() const
{
    return is_in_environment("TUTTI_TIMEOUT") ? std::chrono::milliseconds(0) : timeout;
}

} // namespace torch_tutti
