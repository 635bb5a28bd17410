#include "base/json.h"

/* The length of the UTF-8 sequence at `text`, or 0 if it is malformed or was cut. */
static size_t utf8_length(const unsigned char *text)
{
    const unsigned lead = text[0];
    const size_t length = lead < 0x80 ? 1 : lead < 0xc2 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    const unsigned least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    const unsigned most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;

    if (lead > 0xf4 || (length > 1 && (text[1] < least || text[1] > most)))
        return 0;
    for (size_t i = 2; i < length; i++)
        if ((text[i] & 0xc0) != 0x80)
            return 0;
    return length;
}

void weft_json_write_string(FILE *file, const char *string)
{
    fputc('"', file);
    for (const unsigned char *text = (const unsigned char *)string; *text;) {
        const size_t length = utf8_length(text);
        if (length == 0)
            fputs("\\ufffd", file);
        else if (*text < ' ' || *text == '"' || *text == '\\')
            fprintf(file, "\\u%04x", *text);
        else
            fwrite(text, 1, length, file);
        text += length > 0 ? length : 1;
    }
    fputc('"', file);
}
