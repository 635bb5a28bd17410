/* Redirects a loaded library's calls of an imported function. */
#include "heap/internal.h"

#include "base/error.h"

#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
enum { CALL_ENTRY = R_X86_64_JUMP_SLOT, ADDRESS_ENTRY = R_X86_64_GLOB_DAT };
#elif defined(__aarch64__)
enum { CALL_ENTRY = R_AARCH64_JUMP_SLOT, ADDRESS_ENTRY = R_AARCH64_GLOB_DAT };
#else
enum { CALL_ENTRY = -1, ADDRESS_ENTRY = -1 }; /* on other CPUs nothing is redirected */
#endif

typedef struct request {
    const char *library, *symbol;
    weft_any_function *target;
    weft_status status;
} request;

typedef struct object {
    uintptr_t base;
    const Elf64_Dyn *dynamic;
    uintptr_t sealed_start, sealed_end; /* the pages that the loader has made read-only */
} object;

static void *at(uintptr_t address)
{
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}

static uintptr_t page_of(uintptr_t address)
{
    return address - address % (uintptr_t)getpagesize();
}

static object describe(const struct dl_phdr_info *info)
{
    object self = {info->dlpi_addr};

    for (size_t i = 0; i < info->dlpi_phnum; i++) {
        const uintptr_t start = self.base + info->dlpi_phdr[i].p_vaddr;

        if (info->dlpi_phdr[i].p_type == PT_DYNAMIC)
            self.dynamic = at(start);
        if (info->dlpi_phdr[i].p_type == PT_GNU_RELRO) {
            self.sealed_start = page_of(start);
            self.sealed_end = page_of(start + info->dlpi_phdr[i].p_memsz);
        }
    }
    return self;
}

static uintptr_t value_of(const object *self, int64_t tag)
{
    for (const Elf64_Dyn *entry = self->dynamic; entry && entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    return 0;
}

/* glibc adds the base to these addresses as it loads, and musl does not. */
static const void *table_of(const object *self, int64_t tag)
{
    const uintptr_t address = value_of(self, tag);
    return at(address < self->base ? self->base + address : address);
}

static weft_status write_entry(const object *self, uintptr_t address, const request *wanted)
{
    const bool is_sealed = self->sealed_start <= address && address < self->sealed_end;
    const size_t page = (size_t)getpagesize();

    if (is_sealed && mprotect(at(page_of(address)), page, PROT_READ | PROT_WRITE) != 0)
        return weft_fail_errno("cannot redirect %s in %s", wanted->symbol, wanted->library);
    __atomic_store_n((weft_any_function **)at(address), wanted->target, __ATOMIC_RELEASE);
    if (is_sealed)
        mprotect(at(page_of(address)), page, PROT_READ);
    return WEFT_OK;
}

static weft_status redirect_in(const object *self, int64_t table_tag, int64_t size_tag,
                               const request *wanted)
{
    const Elf64_Rela *relocations = table_of(self, table_tag);
    const Elf64_Sym *symbols = table_of(self, DT_SYMTAB);
    const char *names = table_of(self, DT_STRTAB);
    const size_t count = value_of(self, size_tag) / sizeof *relocations;

    for (const Elf64_Rela *each = relocations; each < relocations + count; each++) {
        const int64_t type = ELF64_R_TYPE(each->r_info);

        if ((type == CALL_ENTRY || type == ADDRESS_ENTRY) &&
            strcmp(names + symbols[ELF64_R_SYM(each->r_info)].st_name, wanted->symbol) == 0)
            WEFT_TRY(write_entry(self, self->base + each->r_offset, wanted));
    }
    return WEFT_OK;
}

static int redirect_object(struct dl_phdr_info *info, size_t size, void *context)
{
    request *wanted = context;
    const char *slash = strrchr(info->dlpi_name, '/');

    (void)size;
    if (CALL_ENTRY < 0 || strcmp(slash ? slash + 1 : info->dlpi_name, wanted->library) != 0)
        return 0;
    const object self = describe(info);
    wanted->status = redirect_in(&self, DT_JMPREL, DT_PLTRELSZ, wanted);
    if (wanted->status == WEFT_OK)
        wanted->status = redirect_in(&self, DT_RELA, DT_RELASZ, wanted);
    return wanted->status != WEFT_OK;
}

weft_status weft_imports_redirect(const char *library, const char *symbol,
                                  weft_any_function *target)
{
    request wanted = {library, symbol, target, WEFT_OK};

    dl_iterate_phdr(redirect_object, &wanted);
    return wanted.status;
}
