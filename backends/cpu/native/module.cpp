// The Python module `attnspec.backends.cpu._kernel`, through which backends/cpu/backend.py calls the kernel.
//
// A function takes the name of an instruction set and the bytes of one struct of problem.h or cache.h. It
// runs that set's kernel (kernel.h) without the GIL, and the results go to the addresses in the struct. The
// module uses Python's stable ABI and no libtorch, so one build serves every version of both.
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <cstring>
#include <new>
#include <type_traits>
#include <vector>

#include "cache.h"
#include "problem.h"
#include "schedule.h"

namespace attnspec {
namespace {

// These are the kernels that this processor can run, fastest first.
const std::vector<const Kernel*> kKernels = [] {
    std::vector<const Kernel*> kernels;
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
        kernels.push_back(&kAvx512);
        // Intel's processors have these instructions too, but multiply floats faster.
        if (__builtin_cpu_supports("avx512bf16"))
            kernels.insert(__builtin_cpu_is("amd") ? kernels.begin() : kernels.end(), &kAvx512Bf16);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) kernels.push_back(&kAvx2);
#endif
    kernels.push_back(&kBaseline);
    return kernels;
}();

PyObject* instruction_sets(PyObject*, PyObject*) {
    PyObject* names = PyTuple_New(Py_ssize_t(kKernels.size()));
    for (size_t at = 0; names && at < kKernels.size(); ++at) {
        PyTuple_SetItem(names, Py_ssize_t(at), PyUnicode_FromString(kKernels[at]->name));
    }
    return names;
}

// Returns whether the tensors have storage. One that only stands for a tensor, as in tracing, has address 0.
bool has_memory(const Problem& problem) {
    const bool is_in_slabs = problem.pages && !problem.pages->ids;  // then k and v give only strides
    return problem.q.data && (is_in_slabs || (problem.k.data && problem.v.data));
}
bool has_memory(const Choice& choice) { return choice.q.data; }
bool has_memory(const RowsToPack& rows) { return rows.x.data; }
bool has_memory(const NewTokens& tokens) { return tokens.k.data && tokens.v.data; }

// Returns how many threads to use. Waking another thread takes longer than a call of a few tokens does.
Index useful_threads(const Problem& problem) {
    const double pairs = double(problem.batch * problem.heads) * problem.queries * problem.keys;
    return pairs * (problem.dim + problem.value_dim) <= 1 << 16 ? 1 : problem.threads;
}

// Calls the entry point that takes this kind of arguments.
void start(const Kernel& kernel, const Problem& problem, ThreadGroup& thread_group) {
    if (problem.grad_q) return kernel.backward(problem, thread_group);
    if (problem.weights) return kernel.weigh(problem, thread_group);
    kernel.forward(problem, thread_group);
}
void start(const Kernel& kernel, const Choice& choice, ThreadGroup& thread_group) {
    kernel.choose(choice, thread_group);
}
void start(const Kernel& kernel, const RowsToPack& rows, ThreadGroup& thread_group) {
    kernel.pack(rows, thread_group);
}
void start(const Kernel& kernel, const NewTokens& tokens, ThreadGroup& thread_group) {
    kernel.append(tokens, thread_group);
}
void start(const Kernel& kernel, const DecodingStep& step, ThreadGroup& thread_group) {
    kernel.decode(step, thread_group);
}

// Returns the kernel of that name, or null if this processor cannot run it.
const Kernel* find_kernel(const char* name) {
    for (const Kernel* kernel : kKernels) {
        if (std::strcmp(kernel->name, name) == 0) return kernel;
    }
    return nullptr;
}

// Runs the named kernel on the bytes of a `Packed`. Ctrl-C stops it between tasks.
template <class Packed>
PyObject* run(PyObject*, PyObject* arguments) {
    const char* name;
    const char* packed;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "sy#", &name, &packed, &size)) return nullptr;
    const Kernel* kernel = find_kernel(name);
    if (!kernel) return PyErr_Format(PyExc_ValueError, "this processor cannot run the %s kernel", name);
    if (size != sizeof(Packed))
        return PyErr_Format(PyExc_RuntimeError, "the cpu kernel is out of date: reinstall attnspec");
    Packed problem;
    std::memcpy(&problem, packed, sizeof problem);
    if (!has_memory(problem)) {
        return PyErr_Format(PyExc_ValueError,
                            "got a tensor with no memory behind it; expected real q, k and v");
    }
    if constexpr (std::is_base_of_v<Problem, Packed>) problem.threads = useful_threads(problem);

    PyThreadState* python = PyEval_SaveThread();
    bool out_of_memory = false;
    try {
        // Python's signal handlers need the GIL, so it is taken back for a moment.
        const auto is_interrupted = [&python] {
            PyEval_RestoreThread(python);
            const bool raised = PyErr_CheckSignals() != 0;
            python = PyEval_SaveThread();
            return raised;
        };
        ThreadGroup thread_group(problem.threads, is_interrupted);
        start(*kernel, problem, thread_group);
        out_of_memory = thread_group.outcome() == ThreadGroup::kOutOfMemory;
    } catch (const std::bad_alloc&) {
        out_of_memory = true;
    }
    PyEval_RestoreThread(python);
    if (PyErr_Occurred()) return nullptr;
    if (out_of_memory) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

PyMethodDef kMethods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS,
     "The kernels that this processor can run, fastest first."},
    {"run", run<Problem>, METH_VARARGS, "Run the named kernel on a packed Problem."},
    {"choose", run<Choice>, METH_VARARGS, "Run the named kernel on a packed Choice."},
    {"pack", run<RowsToPack>, METH_VARARGS, "Run the named kernel on packed RowsToPack."},
    {"append", run<NewTokens>, METH_VARARGS, "Run the named kernel on packed NewTokens."},
    {"decode", run<DecodingStep>, METH_VARARGS, "Run the named kernel on a packed DecodingStep."},
    {},
};

PyModuleDef kModule = {
    PyModuleDef_HEAD_INIT, "_kernel", nullptr, 0, kMethods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace attnspec

PyMODINIT_FUNC PyInit__kernel() { return PyModule_Create(&attnspec::kModule); }
