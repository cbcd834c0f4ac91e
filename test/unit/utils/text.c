/* Values as people type them, JSON strings, and the proof of a key. */
#include <stdio.h>

#include "unit.h"
#include "utils/buffer.h"
#include "utils/hmac.h"
#include "utils/text.h"

UNIT(sizes_times_and_truths_are_read_as_typed)
{
    const struct {
        const char *text;
        size_t bytes;
    } sizes[] = {{"512", 512},  {"4K", 4096},         {"4 KiB", 4096},
                 {"4kb", 4096}, {"1.5m", 1536 * KIB}, {"8G", 8192 * MIB}};
    size_t bytes;
    double seconds;
    bool yes;
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        assert_true(text_to_bytes(sizes[i].text, &bytes) && bytes == sizes[i].bytes);
    assert_true(text_to_seconds("1.5m", &seconds) && seconds == 90);
    assert_true(text_to_seconds("250 ms", &seconds) && seconds == 0.25);
    assert_true(text_to_bool("Yes", &yes) && yes && text_to_bool("OFF", &yes) && !yes);
    const char *const bad[] = {
        "", "k", "-1", "1,5m", "4 K B", "nan", "0x10", "1e3", "99999999999999999999t"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(text_to_bytes(bad[i], &bytes) || text_to_seconds(bad[i], &seconds) ||
                     text_to_bool(bad[i], &yes));
}

UNIT(a_message_is_cut_between_characters)
{
    static const char *const expected[] = {"",     "a",    "a",    "aç",   "aç",   "aç",
                                           "aç実", "aç実", "aç実", "aç実", "aç実🎻"};
    for (size_t i = 0; i < COUNT_OF(expected); i++) {
        char text[16];
        text_format(text, i + 1, "%s", "aç実🎻");
        assert_string_equal(text, expected[i]);
    }
}

UNIT(any_bytes_become_one_word_for_bash)
{
    static const char *const words[][2] = {
        {"run-7.a/b", "run-7.a/b"},          {"", "''"},
        {"a $(b) ç", "'a $(b) ç'"},          {"'tis", "''\\''tis'"},
        {"a\n1'\\", "$'a\\0121\\047\\134'"}, {"caf\xe9", "$'caf\\351'"}};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        buffer_t out = {0};
        buffer_shell_word(&out, words[i][0]);
        assert_string_equal(out.data, words[i][1]);
        buffer_free(&out);
    }
}

UNIT(ranks_are_listed_in_runs)
{
    char text[64] = "";
    text_append_ranks(text, sizeof(text), (bool[]){1, 1, 1, 0, 0, 1}, 6);
    assert_string_equal(text, "ranks 0-2, 5");
}

UNIT(any_bytes_become_a_json_string)
{
    buffer_t out = {0};
    buffer_json(&out, "", "a\"\\\n\xc3\xa9\xff\xed\xa0\x80\xe2\x82");
    assert_string_equal(out.data,
                        "\"a\\\"\\\\\\u000a\xc3\xa9\\ufffd\\ufffd\\ufffd\\ufffd\\ufffd\\ufffd\"");
    buffer_free(&out);
}

static void expect_hmac(const void *key, size_t key_bytes, const char *message,
                        const char *expected)
{
    hmac_t hmac = hmac_sha256(key, key_bytes, message, strlen(message));
    char hex[65] = "";
    for (size_t i = 0; i < sizeof(hmac.bytes); i++)
        text_append(hex, sizeof(hex), "%02x", hmac.bytes[i]);
    assert_string_equal(hex, expected);
}

/* The digests are those of Python's hmac module. The lengths straddle SHA-256's block. */
UNIT(hmac_agrees_with_another_implementation)
{
    char filler[132] = "";
    memset(filler, 'x', sizeof(filler) - 1);
    expect_hmac(filler, 0, filler + 131,
                "b613679a0814d9ec772f95d778c35fc5ff1697c493715653c6c712144292c5ad");
    expect_hmac(filler, 64, filler + 76,
                "d792a74167fe9604d89f7c3ab033e80992101270e1d34b3a51a8e2381174cbfb");
    expect_hmac(filler, 65, filler + 75,
                "0f98db27d71b33b4fe27a34ae9dc842e8577c6aae09f6158f6db6aeb988bee6a");
    expect_hmac(filler, 131, filler + 0,
                "fd40f24a2e159e306149076afebeff383277e74d3515a9d01e4272cb0dd5b7f0");
}
