/* Between the library and the interpreter: errors, the GIL, signals and the exit. */
#include "binding.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

enum { EXIT_WAIT_MS = 2000 };

static PyObject *make_error, *record_error;
static _Thread_local PyThreadState *released; /* while this thread is in the library */
static atomic_bool exiting;
static _Atomic pid_t failed_process;
static atomic_int python_threads; /* the library's threads that are running Python */

PyObject *error_new(weft_status status, const char *message)
{
    /* A message may have been cut inside a character. */
    return PyObject_CallFunction(
        make_error, "sN", weft_status_name(status),
        PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "replace"));
}

bool succeeded(weft_status status)
{
    if (status == WEFT_OK)
        return true;
    /* A Ctrl-C that reached all ranks is the cause, even if a peer's abort came first. */
    PyObject *error = PyErr_Occurred() ? NULL : error_new(status, weft_last_error());
    PyObject *recorded = error ? PyObject_CallFunctionObjArgs(record_error, error, NULL) : NULL;
    if (recorded && PyErr_CheckSignals() == 0)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(recorded);
    Py_XDECREF(error);
    return false;
}

void call_pause(void)
{
    PyEval_RestoreThread(released);
    released = NULL;
}

void call_resume(void)
{
    released = PyEval_SaveThread();
}

bool is_in_call(void)
{
    return released != NULL;
}

static bool check_signals(void)
{
    if (!released || atomic_load(&exiting))
        return false;
    call_pause();
    /* A handler's calls must not take the timeout of the call that it interrupts. */
    const uint64_t timeout_ms = weft_set_thread_timeout(0);
    const bool raised = PyErr_Occurred() || PyErr_CheckSignals() != 0;
    weft_set_thread_timeout(timeout_ms);
    call_resume();
    return raised;
}

bool python_enter(PyGILState_STATE *state)
{
    atomic_fetch_add(&python_threads, 1);
    if (atomic_load(&exiting)) {
        atomic_fetch_sub(&python_threads, 1);
        return false;
    }
    *state = PyGILState_Ensure();
    return true;
}

void python_leave(PyGILState_STATE state)
{
    PyGILState_Release(state);
    atomic_fetch_sub(&python_threads, 1);
}

bool python_is_exiting(void)
{
    return atomic_load(&exiting);
}

weft_status error_from_exception(weft_status status)
{
    PyObject *type, *value, *traceback;

    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject *text = PyObject_Repr(value);
    const char *message = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    weft_set_error(status, message ? message : "an exception that cannot be printed");
    PyErr_Clear();
    Py_XDECREF(text);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    return status;
}

static PyObject *prepare_exit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    atomic_store(&exiting, true);
    call_resume();
    for (int waited = 0; atomic_load(&python_threads) > 0 && waited < EXIT_WAIT_MS; waited++)
        usleep(1000);
    call_pause();
    Py_RETURN_NONE;
}

static PyObject *fail_exit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    atomic_store(&failed_process, getpid());
    Py_RETURN_NONE;
}

/* Python's exit handlers cannot change the status. This handler runs after theirs and weft's. */
static void replace_exit_status(int status, void *Py_UNUSED(context))
{
    if (status == EXIT_SUCCESS && atomic_load(&failed_process) == getpid()) {
        fflush(NULL);
        _exit(EXIT_FAILURE);
    }
}

PyMethodDef runtime_methods[] = {
    {"prepare_exit", prepare_exit, METH_NOARGS},
    {"fail_exit", fail_exit, METH_NOARGS},
    {NULL},
};

static void forget_python_threads(void)
{
    atomic_store(&python_threads, 0);
}

bool runtime_init(void)
{
    PyObject *errors = PyImport_ImportModule("weft._errors");

    make_error = errors ? PyObject_GetAttrString(errors, "make_error") : NULL;
    record_error = make_error ? PyObject_GetAttrString(errors, "record_error") : NULL;
    Py_XDECREF(errors);
    if (!record_error)
        return false;
    weft_set_interrupt_check(check_signals);
    on_exit(replace_exit_status, NULL);
    pthread_atfork(NULL, NULL, forget_python_threads);
    return true;
}
