#include "titles.hpp"

#include <tutti.h>

namespace torch_tutti
{
namespace
{

constexpr int MAX_RANGES = 8;

// "ranks 0-2, 5".
std::string ranks_in_words(const std::vector<int> &ranks)
{
    std::string text = ranks.size() == 1 ? "rank " : "ranks ";
    int ranges = 0;
    for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
        if (ranges++ == MAX_RANGES)
            return text + ", ... (" + std::to_string(ranks.size()) + " in all)";
        while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1)
            last++;
        text += (first ? ", " : "") + std::to_string(ranks[first]);
        if (last > first)
            text += "-" + std::to_string(ranks[last]);
    }
    return text;
}

bool is_given(const std::string &description)
{
    return !description.empty() && description != "undefined";
}

} // namespace

std::string title_of(const std::string &name, const std::string &description,
                     const std::vector<int> &ranks)
{
    if (description != "default_pg")
        return "process group \"" + abridged(is_given(description) ? description : name) +
               "\" of " + ranks_in_words(ranks);
    bool is_renumbered = !ranks.empty() && ranks.back() + 1 != std::ssize(ranks);
    return "the default process group" +
           (is_renumbered ? ", whose members Tutti knows as " + ranks_in_words(ranks) : "");
}

std::string description_of(const std::string &description, const std::vector<int> &ranks)
{
    return is_given(description) ? abridged(description) : ranks_in_words(ranks);
}

std::string abridged(const std::string &text)
{
    const std::string mark = "...";
    if (text.size() <= TUTTI_MAX_LABEL_BYTES)
        return text;
    size_t length = TUTTI_MAX_LABEL_BYTES - mark.size();
    while (length > 0 && (static_cast<unsigned char>(text[length]) & 0xc0) == 0x80)
        length--;
    return text.substr(0, length) + mark;
}

} // namespace torch_tutti
