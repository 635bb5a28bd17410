/* An intrusive, doubly linked list. An item embeds a weft_link named `link`. Zero is an empty list.
 * The caller does any locking. */
#ifndef WEFT_BASE_LIST_H
#define WEFT_BASE_LIST_H

#include <stdbool.h>
#include <stddef.h>

typedef struct weft_link {
    struct weft_link *next, *previous;
} weft_link;

typedef struct weft_list {
    weft_link *first, *last;
} weft_list;

static inline void *weft_link_item(weft_link *link, size_t offset)
{
    return link ? (char *)link - offset : NULL;
}

/* The item that embeds the link `at`, or NULL if `at` is. */
#define WEFT_ITEM(type, at) ((type *)weft_link_item(at, offsetof(type, link)))

/* Visits the items in order. The body may remove or free `item`, but no other. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `type` begins a declaration */
#define WEFT_FOR_EACH(type, item, list)                             \
    for (type *item = WEFT_ITEM(type, (list)->first), *item##_next; \
         item && (item##_next = WEFT_ITEM(type, item->link.next), true); item = item##_next)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline void weft_list_append(weft_list *list, weft_link *link)
{
    *link = (weft_link){NULL, list->last};
    *(list->last ? &list->last->next : &list->first) = link;
    list->last = link;
}

static inline void weft_list_prepend(weft_list *list, weft_link *link)
{
    *link = (weft_link){list->first, NULL};
    *(list->first ? &list->first->previous : &list->last) = link;
    list->first = link;
}

/* Puts `link` before `next`, or at the end if that is NULL. */
static inline void weft_list_insert(weft_list *list, weft_link *link, weft_link *next)
{
    *link = (weft_link){next, next ? next->previous : list->last};
    *(link->previous ? &link->previous->next : &list->first) = link;
    *(next ? &next->previous : &list->last) = link;
}

static inline void weft_list_remove(weft_list *list, const weft_link *link)
{
    *(link->previous ? &link->previous->next : &list->first) = link->next;
    *(link->next ? &link->next->previous : &list->last) = link->previous;
}

/* Removes and returns the first link, or NULL. */
static inline weft_link *weft_list_pop(weft_list *list)
{
    weft_link *first = list->first;

    if (first) {
        list->first = first->next;
        *(first->next ? &first->next->previous : &list->last) = NULL;
    }
    return first;
}

#endif
