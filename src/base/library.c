#include "base/library.h"

#include "base/error.h"

#include <dlfcn.h>
#include <string.h>

weft_status weft_library_load(const char *file, const weft_symbol *symbols, size_t count)
{
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);

    if (!library)
        return weft_fail(WEFT_ERR_SYSTEM, "cannot load %s", dlerror());
    for (const weft_symbol *symbol = symbols; symbol < symbols + count; symbol++) {
        const void *address = dlsym(library, symbol->name);
        if (!address && !symbol->optional)
            return weft_fail(WEFT_ERR_SYSTEM, "%s lacks %s, so it is too old or another library",
                             file, symbol->name);
        memcpy(symbol->pointer, (const void *)&address, sizeof address);
    }
    return WEFT_OK;
}

const char *weft_library_file(void (*function)(void))
{
    Dl_info found;
    return dladdr((const void *)(uintptr_t)function, &found) ? found.dli_fname : "an unknown file";
}
