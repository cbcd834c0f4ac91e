// The backend as Python sees it.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "allocator.hpp"
#include "backend.hpp"
#include "rendezvous.hpp"
#include "threads.hpp"

namespace torch_tutti
{
namespace
{

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

c10::intrusive_ptr<Options> make_options(bool is_high_priority_stream,
                                         std::optional<bool> record_stacks,
                                         const std::optional<std::string> &on_failure,
                                         const py::object &reproducible,
                                         const py::object &compression)
{
    auto options = c10::make_intrusive<Options>();
    options->is_high_priority_stream = is_high_priority_stream;
    options->record_stacks = record_stacks.value_or(options->record_stacks);
    options->on_failure = on_failure.value_or(options->on_failure);
    options->arithmetic = Arithmetic::read(reproducible, compression);
    return options;
}

void bind_options(py::module_ &module)
{
    py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(module, "Options")
        .def(py::init(&make_options), py::arg("is_high_priority_stream") = false,
             py::arg("record_stacks") = py::none(), py::arg("on_failure") = py::none(),
             py::kw_only(), py::arg("reproducible") = py::none(),
             py::arg("compression") = py::none())
        .def_readwrite("is_high_priority_stream", &Options::is_high_priority_stream)
        .def_readwrite("record_stacks", &Options::record_stacks)
        .def_readwrite("on_failure", &Options::on_failure)
        .def_property(
            "reproducible",
            [](const Options &self) { return self.arithmetic.reproducible_in_python(); },
            [](Options &self, const py::object &value) {
                self.arithmetic.order = Arithmetic::read(value, py::none()).order;
            })
        .def_property(
            "compression",
            [](const Options &self) { return self.arithmetic.compression_in_python(); },
            [](Options &self, const py::object &value) {
                self.arithmetic.compression = Arithmetic::read(py::none(), value).compression;
            })
        .def("__copy__", [](const Options &self) { return c10::make_intrusive<Options>(self); })
        .def("__deepcopy__", [](const Options &self,
                                const py::dict &) { return c10::make_intrusive<Options>(self); })
        .def("for_group",
             [](const Options &self, const std::string &name, std::chrono::milliseconds timeout) {
                 auto options = c10::make_intrusive<Options>(self);
                 options->group_name = name;
                 options->timeout = timeout;
                 return options;
             });
}

void bind_arithmetic(py::module_ &module)
{
    py::class_<Arithmetic>(module, "Arithmetic").def(py::init(&Arithmetic::read));
    module.def("swap_arithmetic", &swap_thread_arithmetic);
    module.def("enter_arithmetic", [](Arithmetic inner) {
        return swap_thread_arithmetic(inner.within(thread_arithmetic()));
    });
}

void bind_backend(py::module_ &module)
{
    py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
        .def(py::init([](const c10::intrusive_ptr<c10d::Store> &store, int rank, int size,
                         const Options &options, bool connects) {
                 py::gil_scoped_release released;
                 return c10::make_intrusive<Backend>(store, rank, size, options, connects);
             }),
             py::arg("store"), py::arg("rank"), py::arg("size"), py::arg("options"),
             py::arg("connects") = true)
        .def_static(
            "join",
            [](const std::optional<std::string> &ticket, const Options &options,
               std::optional<at::Device> device) {
                options.policy();
                return c10::make_intrusive<Backend>(join_by_itself(ticket, options.timeout, device),
                                                    options, device);
            },
            WithoutGil())
        .def("is_connected", &Backend::is_connected, WithoutGil())
        .def("job_ranks", &Backend::job_ranks, WithoutGil())
        .def("lost_ranks", &Backend::lost_ranks, WithoutGil())
        .def("agree", &Backend::agree, WithoutGil())
        .def("survivors", &Backend::survivors, WithoutGil())
        .def("ticket", &Backend::ticket, WithoutGil())
        .def("grow", &Backend::grow, WithoutGil())
        .def("leave", &Backend::leave, WithoutGil())
        .def("flush_cuda_collectives", &Backend::flush_cuda_collectives, WithoutGil())
        .def("flush_sends", &Backend::flush_sends, WithoutGil())
        .def("stand_in_for", &Backend::stand_in_for)
        .def("set_arithmetic", &Backend::set_arithmetic, WithoutGil())
        .def("begin_batch", &Backend::begin_batch, WithoutGil())
        .def("end_batch", &Backend::end_batch, WithoutGil())
        .def("drop_batch", &Backend::drop_batch, WithoutGil())
        .def("new_group", &Backend::new_group, WithoutGil())
        .def("dump", &Backend::dump, py::arg("path") = py::none(), WithoutGil(),
             "Writes this rank's flight recorder to a file, by default in TUTTI_DUMP_DIR.")
        .def("perform_nocolor_split", [](const Backend &, const py::object &) {})
        .def("get_error", &Backend::getError, WithoutGil())
        .def_property_readonly("options", &Backend::getBackendOptions);
}

void before_exit()
{
    threads::stop_tasks();
    settle_teams();
}

} // namespace
} // namespace torch_tutti

PYBIND11_MODULE(_C, module) // NOLINT
{
    using namespace torch_tutti;
    bind_options(module);
    bind_arithmetic(module);
    bind_backend(module);
    module.def("empty", &shared_empty, WithoutGil());
    module.def("empty_cache", &empty_cache, WithoutGil(),
               "Frees the shared memory that no tensor uses.");
    module.def("swap_label", &python::swap_label);
    module.def("before_exit", &before_exit, WithoutGil());
}
