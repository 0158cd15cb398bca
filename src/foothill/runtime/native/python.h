// The bridge to Python. It declares the little of CPython and libtorch_python that it uses, so that the glue builds
// on machines without Python's headers.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/python_stub.h>
#include <unistd.h>

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* args, ssize_t count);
  int flags = 0x80;  // METH_FASTCALL
  const char* doc = nullptr;
};

extern "C" {
extern PyObject _Py_NoneStruct, PyFloat_Type, *PyExc_UserWarning, *THPVariableClass;
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* PyErr_Occurred();
int PyErr_WarnEx(PyObject* category, const char* text, ssize_t level);
int PyErr_CheckSignals();
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
PyObject* PyObject_Type(PyObject*);
int PyType_IsSubtype(PyObject*, PyObject*);
PyObject* PyObject_Vectorcall(PyObject* callable, PyObject* const* args, size_t count, PyObject* names);
long long PyLong_AsLongLong(PyObject*);
double PyFloat_AsDouble(PyObject*);
const char* PyUnicode_AsUTF8AndSize(PyObject*, ssize_t*);
PyObject* PyBytes_FromStringAndSize(const char*, ssize_t);
PyObject* PyTuple_New(ssize_t);
ssize_t PyTuple_Size(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ssize_t);
int PyTuple_SetItem(PyObject*, ssize_t, PyObject*);
PyObject* PyDict_GetItemWithError(PyObject*, PyObject*);
int PyDict_SetItemString(PyObject*, const char*, PyObject*);
PyObject* PyCapsule_New(void*, const char* name, void (*destroy)(PyObject*));
void* PyCapsule_GetPointer(PyObject*, const char* name);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
}

namespace pybind11 {
struct handle {
  PyObject* pointer;
};
struct object : handle {
  ~object() {}
};  // the destructor gives it pybind11's calling convention
}  // namespace pybind11
PyObject* THPVariable_Wrap(const at::TensorBase&);
namespace torch {
void translate_exception_to_python(const std::exception_ptr&);
}
namespace torch::jit {
pybind11::object toPyObject(c10::IValue);
c10::IValue toIValue(pybind11::handle, const c10::TypePtr&, std::optional<int32_t> length);
}  // namespace torch::jit

namespace foothill {

using at::Tensor;
using c10::Device;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::Stack;
constexpr auto kNpu = c10::DeviceType::PrivateUse1;

size_t object_header_bytes;  // a Python tensor is an object header and then an at::Tensor

struct PythonErrorIsSet {};

template <class T>
T checked(T value) {
  if (PyErr_Occurred()) throw PythonErrorIsSet();
  return value;
}

// A borrowed Python object. Sequences are tuples.
struct Py {
  PyObject* object;

  bool is_none() const { return object == &_Py_NoneStruct; }
  PyObject* type() const {
    PyObject* type = PyObject_Type(object);
    Py_DecRef(type);
    return type;
  }
  bool is_tensor() const { return PyType_IsSubtype(type(), THPVariableClass); }
  size_t size() const { return checked(PyTuple_Size(object)); }
  Py operator[](size_t index) const { return {checked(PyTuple_GetItem(object, index))}; }
  int64_t integer() const { return checked(PyLong_AsLongLong(object)); }
  std::string text() const { return checked(PyUnicode_AsUTF8AndSize(object, nullptr)); }
  IValue value(const c10::TypePtr& type, std::optional<int32_t> length = {}) const {
    return torch::jit::toIValue({object}, type, length);
  }
  Device device() const { return value(c10::DeviceObjType::get()).toDevice(); }
  const Tensor& tensor() const {
    TORCH_CHECK_TYPE(is_tensor(), "expected a tensor");
    return *reinterpret_cast<const Tensor*>(reinterpret_cast<const char*>(object) + object_header_bytes);
  }
  template <class Convert>
  auto map(Convert convert) const {
    std::vector<decltype(convert(*this))> items;
    for (size_t index : c10::irange(size())) items.push_back(convert((*this)[index]));
    return items;
  }
  std::vector<int64_t> integers() const {
    return map([](Py item) { return item.integer(); });
  }
};

// At exit, Python ends a daemon thread that asks for the GIL by unwinding it. In torch's frames or ours that meets a
// destructor, and would abort the process. So the thread waits for the end instead, as it does from Python 3.14.
void let_daemon_threads_wait_at_exit() {
  static std::terminate_handler previous = std::set_terminate([] {
    while (!Py_IsInitialized() && gettid() != getpid() && !std::current_exception()) pause();
    previous();
  });
}

struct HoldingGil {
  int state = PyGILState_Ensure();
  ~HoldingGil() { PyGILState_Release(state); }
};

// Keeps an object alive. Any thread may drop the last copy, with or without the GIL.
std::shared_ptr<PyObject> hold(Py py) {
  Py_IncRef(py.object);
  return {py.object, [](PyObject* object) {
            if (!Py_IsInitialized()) return;
            HoldingGil gil;
            Py_DecRef(object);
          }};
}

// Lets Ctrl-C stop long work that runs inside `builtin` and `without_gil`. It takes the GIL only once a second.
struct Signals {
  time_t second = time(nullptr);

  void handle() {
    if (time_t current = time(nullptr); std::exchange(second, current) == current || gettid() != getpid()) return;
    HoldingGil gil;
    if (PyErr_CheckSignals()) throw PythonErrorIsSet();
  }
};

// Runs the body of a builtin function, and turns what it throws into the Python exception that torch would raise.
template <class Body>
PyObject* builtin(Body body) noexcept {
  try {
    return body();
  } catch (const PythonErrorIsSet&) {
  } catch (...) {
    if (!std::current_exception()) std::terminate();  // no exception, but a daemon thread that Python is ending
    torch::translate_exception_to_python(std::current_exception());
  }
  return nullptr;
}

// Runs `body` with the GIL released, and then issues torch's warnings as Python's.
template <class Body>
void without_gil(Body body) {
  struct Released : c10::WarningHandler {
    std::vector<std::string> warnings;
    void* thread = PyEval_SaveThread();
    void process(const c10::Warning& warning) override { warnings.push_back(warning.msg()); }
    ~Released() override { PyEval_RestoreThread(thread); }
  };
  std::vector<std::string> warnings;
  {
    Released released;
    c10::WarningUtils::WarningHandlerGuard guard(&released);
    body();
    warnings.swap(released.warnings);
  }
  for (const auto& warning : warnings) checked(PyErr_WarnEx(PyExc_UserWarning, warning.c_str(), 1));
}

c10::OperatorHandle find_operator(const std::string& full_name) {
  size_t dot = full_name.find('.');
  std::string overload = dot == std::string::npos ? "" : full_name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(full_name.substr(0, dot).c_str(), overload.c_str());
}

// Calls `glue.HOOKS[name]`. Going through an operator leaves the GIL and Python's exceptions to torch.
IValue call_hook(const char* name, std::initializer_list<IValue> head, c10::ArrayRef<IValue> tail = {}) {
  static auto hook = find_operator("foothill::_hook");
  c10::impl::GenericList arguments(c10::AnyType::get());
  for (const IValue& value : head) arguments.push_back(value);
  for (const IValue& value : tail) arguments.push_back(value);
  Stack stack{name, std::move(arguments)};
  hook.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  return std::move(stack.back());
}

}  // namespace foothill
