#include "shared.h"

#include "errors.h"
#include "interpreter.h"
#include "team.h"

typedef struct {
    PyObject base;
    void *data;
    Py_ssize_t bytes;
    bool is_on_device;
} shared_t;

static PyTypeObject *shared_type;

static void free_buffer(void *data)
{
    tutti_free(data);
}

PyObject *shared_allocate(PyObject *self, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"nbytes", "device", NULL};
    Py_ssize_t bytes;
    const char *device = "cpu";
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "n|$s:alloc", names, &bytes, &device))
        return NULL;
    bool is_on_device = strcmp(device, "cuda") == 0;
    if (!is_on_device && strcmp(device, "cpu") != 0) {
        errors_refuse("alloc", "device is \"%s\", and must be \"cpu\" or \"cuda\"", device);
        return NULL;
    }
    if (bytes < 0) {
        errors_refuse("alloc", "nbytes is %zd, which is negative", bytes);
        return NULL;
    }
    tutti_team_t *team = team_handle((team_t *)self, "alloc");
    if (!team)
        return NULL;
    void *data;
    PyThreadState *thread = PyEval_SaveThread();
    tutti_status_t status = tutti_alloc(
        team, (size_t)bytes, is_on_device ? TUTTI_MEMORY_CUDA : TUTTI_MEMORY_HOST, &data);
    PyEval_RestoreThread(thread);
    if (status != TUTTI_OK)
        return errors_raise(status);
    shared_t *shared = (shared_t *)PyType_GenericAlloc(shared_type, 0);
    if (!shared) {
        interpreter_dispose(free_buffer, data, NULL);
        return NULL;
    }
    shared->data = data;
    shared->bytes = bytes;
    shared->is_on_device = is_on_device;
    return &shared->base;
}

static void deallocate(PyObject *self)
{
    interpreter_dispose(free_buffer, ((shared_t *)self)->data, NULL);
    free_instance(self);
}

static int get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    const shared_t *shared = (shared_t *)self;
    if (!shared->is_on_device)
        return PyBuffer_FillInfo(view, self, shared->data, shared->bytes, false, flags);
    view->obj = NULL;
    PyErr_SetString(PyExc_BufferError, "the shared buffer is CUDA memory; wrap it with "
                                       "cupy.asarray or torch.as_tensor");
    return -1;
}

static PyObject *get_cuda_interface(PyObject *self, void *unused)
{
    (void)unused;
    const shared_t *shared = (shared_t *)self;
    if (!shared->is_on_device)
        return PyErr_Format(PyExc_AttributeError, "the shared buffer is host memory");
    return Py_BuildValue("{s:(n),s:s,s:(NO),s:i}", "shape", shared->bytes, "typestr", "|u1", "data",
                         PyLong_FromVoidPtr(shared->data), Py_False, "version", 3);
}

static PyObject *get_nbytes(PyObject *self, void *unused)
{
    (void)unused;
    return PyLong_FromSsize_t(((shared_t *)self)->bytes);
}

static PyObject *get_device(PyObject *self, void *unused)
{
    (void)unused;
    return PyUnicode_FromString(((shared_t *)self)->is_on_device ? "cuda" : "cpu");
}

static PyObject *represent(PyObject *self)
{
    const shared_t *shared = (shared_t *)self;
    return PyUnicode_FromFormat("<tutti.SharedBuffer: %zd bytes of %s memory>", shared->bytes,
                                shared->is_on_device ? "CUDA" : "host");
}

bool shared_open(PyObject *module)
{
    static PyGetSetDef properties[] = {
        {"nbytes", get_nbytes, .doc = "The size in bytes."},
        {"device", get_device, .doc = "\"cpu\" or \"cuda\"."},
        {"__cuda_array_interface__", get_cuda_interface,
         .doc = "CUDA memory as an array of bytes."},
        {0},
    };
    static PyType_Slot slots[] = {
        {Py_tp_doc, "Bytes that the other ranks of the host read without a copy. Host memory has\n"
                    "the buffer protocol, and CUDA memory the CUDA array interface."},
        {Py_tp_getset, properties},
        {Py_tp_repr, represent},
        {Py_bf_getbuffer, get_buffer},
        {Py_tp_dealloc, deallocate},
        {0},
    };
    static PyType_Spec specification = {.name = "tutti.SharedBuffer",
                                        .basicsize = sizeof(shared_t),
                                        .flags =
                                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                        .slots = slots};
    shared_type = (PyTypeObject *)PyType_FromSpec(&specification);
    return shared_type && PyModule_AddType(module, shared_type) == 0;
}
