#pragma once

#include "graph/plan.hpp"

namespace kiln {

/// A program with allocated memory, bound to a backend and ready to run.
class Executable {
 public:
  /// Throws if `plan` exceeds the backend's free memory, before allocating or compiling anything.
  Executable(Backend& backend, Program program, Plan plan);

  void run_graph(GraphId graph_id) const;

  /// Binds all graphs to the backend's current kernels. On failure the previous bindings remain in use.
  void rebind_kernels();

  /// Binds lists of this program's op nodes without graph capture.
  [[nodiscard]] std::vector<Runnable> bind_ops(const std::vector<std::vector<SelectedVariant>>& op_lists) const {
    return backend_.bind_ops(op_lists, buffer_table_);
  }

  template <class T>
  void upload(const Tensor& tensor, std::span<T> values) const {
    backend_.upload(buffer_table_.get_pointer<std::byte>(tensor), std::as_bytes(values));
  }

  /// Enqueues a copy of `tensor` to the host. `values` is valid after the returned Runnable has been called.
  template <class T>
  [[nodiscard]] Runnable download_async(const Tensor& tensor, std::span<T> values) const {
    return backend_.download(std::as_writable_bytes(values), buffer_table_.get_pointer<std::byte>(tensor));
  }

  /// Copies an fp32 tensor to the host and waits for the result.
  [[nodiscard]] std::vector<float> download(const Tensor& tensor) const;

  [[nodiscard]] const Program& get_program() const { return program_; }
  [[nodiscard]] const Plan& get_plan() const { return plan_; }

 private:
  Backend& backend_;
  Program program_;
  Plan plan_;
  std::shared_ptr<std::byte> allocation_;
  BufferTable buffer_table_;
  std::vector<Runnable> runnables_;
};

/// Returns the variant that `plan` selects for each op node, indexed by graph and then by node.
std::vector<std::vector<SelectedVariant>> get_selected_variants(const Program& program, const Plan& plan);

}  // namespace kiln
