//! The calls that a communicator and a group have in common, turned into raw ones.

use std::fmt::Display;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use unisono::internal::{check_counts, check_len, fit};
use unisono::raw::Call;
use unisono::{Collective, Op};

use crate::array::{Argument, Array};
use crate::elements::{self, Elements};
use crate::errors::{exception, misuse, natural, parse};
use crate::rank::{Batch, Rank};
use crate::{lock, norm, views};

type Object<'py> = Bound<'py, PyAny>;

/// The calls of a `Communicator` and of a `Group`.
///
/// Arrays are contiguous, on the communicator's device, and of exactly the lengths that a call needs. A *part* is one
/// rank's share of an array. A call on the CPU is complete when it returns, and one on a GPU is queued on the
/// current stream of its arrays' library.
#[pyclass(module = "unisono", subclass, frozen)]
pub struct Collectives {
    pub rank: Arc<Rank>,
    /// For a group: what it has collected, while it is open.
    collected: Option<Mutex<Option<Batch>>>,
}

/// Collects calls inside a `with` block, and runs them together at its end: collectives in order, and then all
/// sends and receives at once. If the block raises, or a call has a bad argument, none runs.
#[pyclass(module = "unisono", extends = Collectives, frozen)]
pub struct Group;

/// How a collective reduces.
struct Reduction<'a, 'py> {
    op: &'a str,
    scale: Option<&'a Object<'py>>,
}

/// A collective's arrays. An array that this rank does not use may be missing.
enum Operands<'a, 'py> {
    /// With the name of its argument.
    InPlace(&'static str, &'a Object<'py>),
    Apart(Option<&'a Object<'py>>, Option<&'a Object<'py>>),
}

impl<'a, 'py> Operands<'a, 'py> {
    fn new(input: &'a Object<'py>, output: Option<&'a Object<'py>>) -> Self {
        output.map_or(Self::InPlace("input", input), |output| Self::Apart(Some(input), Some(output)))
    }
}

#[pymethods]
impl Collectives {
    /// Gives every rank the reduction of all inputs. With no `output` it replaces the input.
    ///
    /// `op` is sum, prod, min, max, avg, and, or or xor. In a sum, each rank may multiply its input by a `scale`
    /// of its own: a number, or an array of one element that is read when the call runs.
    #[pyo3(signature = (input, output=None, *, op="sum", scale=None))]
    fn all_reduce<'py>(
        &self,
        input: &Object<'py>,
        output: Option<&Object<'py>>,
        op: &str,
        scale: Option<&Object<'py>>,
    ) -> PyResult<()> {
        let operands = Operands::new(input, output);
        self.collective(input.py(), Collective::AllReduce, operands, Some(Reduction { op, scale }), 0)
    }

    /// Adds the sum of all inputs to `residual`, and writes the RMSNorm of each of its rows, times `weight_bias + weight`,
    /// to `output`. That may be the input.
    ///
    /// `quantized` also gets the output, in fp8: over `scale`, or over a scale for each row that goes to `row_scales`.
    #[pyo3(signature = (input, residual, weight, output, *, eps, weight_bias=0.0, quantized=None, scale=None, row_scales=None))]
    #[expect(clippy::too_many_arguments, reason = "Python's are named")]
    fn all_reduce_rms_norm<'py>(
        &self,
        input: &Object<'py>,
        residual: &Object<'py>,
        weight: &Object<'py>,
        output: &Object<'py>,
        eps: f32,
        weight_bias: f32,
        quantized: Option<&Object<'py>>,
        scale: Option<&Object<'py>>,
        row_scales: Option<&Object<'py>>,
    ) -> PyResult<()> {
        let arguments = norm::Arguments {
            input,
            residual,
            weight,
            output,
            eps,
            weight_bias,
            quantized,
            scale,
            row_scales,
        };
        self.run(input.py(), arguments.into_batch(self.rank.device)?)
    }

    /// Gives `root` the reduction of all inputs. With no `output` it replaces the root's input.
    #[pyo3(signature = (input, output=None, *, root, op="sum", scale=None))]
    fn reduce<'py>(
        &self,
        input: &Object<'py>,
        output: Option<&Object<'py>>,
        root: i64,
        op: &str,
        scale: Option<&Object<'py>>,
    ) -> PyResult<()> {
        let is_root = root == self.rank.number as i64;
        let operands =
            if is_root { Operands::new(input, output) } else { Operands::Apart(Some(input), None) };
        self.collective(input.py(), Collective::Reduce, operands, Some(Reduction { op, scale }), root)
    }

    /// Copies the array of `root` into every other rank's.
    #[pyo3(signature = (array, *, root))]
    fn broadcast(&self, array: &Object, root: i64) -> PyResult<()> {
        self.collective(array.py(), Collective::Broadcast, Operands::InPlace("array", array), None, root)
    }

    /// Gives every rank all inputs, in rank order. The input may be this rank's part of the output.
    fn all_gather<'py>(&self, input: &Object<'py>, output: &Object<'py>) -> PyResult<()> {
        self.collective(input.py(), Collective::AllGather, Operands::new(input, Some(output)), None, 0)
    }

    /// Gives rank `r` part `r` of the reduction of all inputs. The output may be that part of the input.
    #[pyo3(signature = (input, output, *, op="sum", scale=None))]
    fn reduce_scatter<'py>(
        &self,
        input: &Object<'py>,
        output: &Object<'py>,
        op: &str,
        scale: Option<&Object<'py>>,
    ) -> PyResult<()> {
        let operands = Operands::new(input, Some(output));
        self.collective(input.py(), Collective::ReduceScatter, operands, Some(Reduction { op, scale }), 0)
    }

    /// Gives rank `r` part `r` of every input, in rank order. With no `output` it replaces the input.
    #[pyo3(signature = (input, output=None))]
    fn all_to_all<'py>(&self, input: &Object<'py>, output: Option<&Object<'py>>) -> PyResult<()> {
        self.collective(input.py(), Collective::AllToAll, Operands::new(input, output), None, 0)
    }

    /// An all-to-all whose parts differ in length: rank `r` is sent the next `input_counts[r]` elements of the
    /// input, and fills the next `output_counts[r]` of the output.
    fn all_to_all_v(
        &self,
        input: &Object,
        input_counts: Vec<i64>,
        output: &Object,
        output_counts: Vec<i64>,
    ) -> PyResult<()> {
        let (call, communicator) = (&Collective::AllToAll, self.rank.member.get()?);
        let (from, to) =
            (self.borrow(call, "input", input, false)?, self.borrow(call, "output", output, true)?);
        Argument { call, name: "output" }.check_elements(&to, from.elements)?;
        if from.address.max(to.address) < (from.address + from.bytes()).min(to.address + to.bytes()) {
            return Err(Argument { call, name: "output" }.error::<PyValueError>("overlaps the input"));
        }
        let mut calls = Vec::new();
        for (name, array, counts, is_send) in
            [("input", &from, input_counts, true), ("output", &to, output_counts, false)]
        {
            let counts =
                counts.into_iter().map(|count| natural("a count", count)).collect::<PyResult<Vec<_>>>()?;
            check_counts(&communicator, name, &counts, array.len).map_err(exception)?;
            let mut start = 0;
            for (peer, count) in counts.into_iter().enumerate() {
                calls.push(transfer(is_send, array, start, count, peer));
                start += count;
            }
        }
        self.run(input.py(), Batch { calls, arrays: vec![from, to] })
    }

    /// Gives `root` all inputs, in rank order. Other ranks need no output.
    #[pyo3(signature = (input, output=None, *, root))]
    fn gather<'py>(&self, input: &Object<'py>, output: Option<&Object<'py>>, root: i64) -> PyResult<()> {
        let operands = Operands::Apart(Some(input), output.filter(|_| root == self.rank.number as i64));
        self.collective(input.py(), Collective::Gather, operands, None, root)
    }

    /// Gives rank `r` part `r` of the input of `root`. Other ranks' inputs may be None.
    #[pyo3(signature = (input, output, *, root))]
    fn scatter<'py>(&self, input: Option<&Object<'py>>, output: &Object<'py>, root: i64) -> PyResult<()> {
        let operands = Operands::Apart(input.filter(|_| root == self.rank.number as i64), Some(output));
        self.collective(output.py(), Collective::Scatter, operands, None, root)
    }

    /// Sends to `peer`, whose next receive from this rank must have the same size.
    ///
    /// It may wait for that receive, so ranks that send to each other, or to themselves, need a group.
    fn send(&self, input: &Object, peer: i64) -> PyResult<()> {
        let array = self.borrow(&"send", "input", input, false)?;
        let calls = vec![transfer(true, &array, 0, array.len, natural("the peer", peer)?)];
        self.run(input.py(), Batch { calls, arrays: vec![array] })
    }

    /// Receives the next send of `peer` to this rank.
    fn receive(&self, output: &Object, peer: i64) -> PyResult<()> {
        let array = self.borrow(&"receive", "output", output, true)?;
        let calls = vec![transfer(false, &array, 0, array.len, natural("the peer", peer)?)];
        self.run(output.py(), Batch { calls, arrays: vec![array] })
    }
}

impl Collectives {
    pub fn immediate(rank: Arc<Rank>) -> Self {
        Self { rank, collected: None }
    }

    pub fn group(&self) -> PyClassInitializer<Group> {
        PyClassInitializer::from(Self { rank: self.rank.clone(), collected: Some(Mutex::default()) })
            .add_subclass(Group)
    }

    fn borrow(&self, call: &dyn Display, name: &str, object: &Object, is_written: bool) -> PyResult<Array> {
        let argument = Argument { call, name };
        let array = if is_written { argument.write(object) } else { argument.read(object) }?;
        argument.check_device(&array, self.rank.device).map(|()| array)
    }

    fn collective(
        &self,
        py: Python,
        collective: Collective,
        operands: Operands,
        reduction: Option<Reduction>,
        root: i64,
    ) -> PyResult<()> {
        let (root, mut arrays) = (natural("the root", root)?, Vec::with_capacity(3));
        let mut borrow = |name, object: Option<&Object>, is_written| -> PyResult<Option<usize>> {
            let Some(object) = object else { return Ok(None) };
            let array = self.borrow(&collective, name, object, is_written)?;
            let first = arrays.first().map_or(array.elements, |first: &Array| first.elements);
            Argument { call: &collective, name }.check_elements(&array, first)?;
            arrays.push(array);
            Ok(Some(arrays.len() - 1))
        };
        let (is_in_place, input, output) = match operands {
            Operands::InPlace(name, both) => borrow(name, Some(both), true).map(|both| (true, both, both))?,
            Operands::Apart(input, output) => {
                (false, borrow("input", input, false)?, borrow("output", output, true)?)
            }
        };
        let len = |array: Option<usize>| array.map_or(0, |array| arrays[array].len);
        let input_len = (!is_in_place).then(|| len(input));
        let fit =
            fit(&*self.rank.member.get()?, collective, root, input_len, len(output)).map_err(exception)?;
        let at = |array: Option<usize>, at: Option<usize>| {
            array.zip(at).map_or(null_mut(), |(array, at)| arrays[array].at(at))
        };
        let (from, to, elements) = (at(input, fit.input), at(output, fit.output), arrays[0].elements);
        let mut call =
            Call::collective(collective, from, to, fit.count * elements.width(), elements.dtype()).root(root);
        if let Some(reduction) = reduction {
            call = self.reducing(call, collective, reduction, &mut arrays)?;
        }
        self.run(py, Batch { calls: vec![call], arrays })
    }

    /// Sets the operator, and adds the scale to `arrays` if it is one.
    fn reducing(
        &self,
        call: Call,
        collective: Collective,
        Reduction { op, scale }: Reduction,
        arrays: &mut Vec<Array>,
    ) -> PyResult<Call> {
        let (op, elements) = (parse::<Op>(op)?, arrays[0].elements);
        let argument = |name| Argument { call: &collective, name };
        let Some(scale) = scale else {
            let problem = || format!("holds {elements}, which the operator {op} does not support");
            return Ok(call.op(elements
                .operator(op)
                .ok_or_else(|| argument("input").error::<PyTypeError>(problem()))?));
        };
        if op != Op::Sum {
            return Err(
                argument("scale").error::<PyValueError>(format_args!("goes with a sum, not with {op}"))
            );
        } else if !matches!(elements, Elements::Plain(dtype) if dtype.is_float()) {
            return Err(argument("scale").error::<PyTypeError>(format_args!("needs floats, not {elements}")));
        }
        let (call, is_array) =
            (call.op(Op::PreMulSum), scale.hasattr("__dlpack__")? || !scale.hasattr("__float__")?);
        if !is_array {
            return Ok(
                call.scalar(elements::encode(elements.dtype(), scale.extract()?).expect("it is a float"))
            );
        }
        let scale = self.borrow(&collective, "scale", scale, false)?;
        argument("scale").check_elements(&scale, elements)?;
        check_len(self.rank.number, collective, "scale", scale.len, 1).map_err(exception)?;
        let call = call.scalar_at(scale.at(0));
        arrays.push(scale);
        Ok(call)
    }

    fn run(&self, py: Python, batch: Batch) -> PyResult<()> {
        let Some(collected) = &self.collected else { return self.rank.submit(py, batch) };
        if let Some(collected) = &mut *lock(collected) {
            collected.calls.extend(batch.calls);
            collected.arrays.extend(batch.arrays);
            return Ok(());
        }
        Err(misuse("a group takes calls only inside its `with` block"))
    }
}

fn transfer(is_send: bool, array: &Array, start: usize, len: usize, peer: usize) -> Call {
    let (address, count, dtype) = (array.at(start), len * array.elements.width(), array.elements.dtype());
    if is_send { Call::send(address, count, dtype, peer) } else { Call::receive(address, count, dtype, peer) }
}

#[pymethods]
impl Group {
    fn __enter__(this: Bound<Self>) -> PyResult<Bound<Self>> {
        let mut collected = lock(Self::collected(&this));
        if collected.is_some() {
            return Err(misuse("the group is already open"));
        }
        *collected = Some(Batch::default());
        drop(collected);
        Ok(this)
    }

    #[pyo3(signature = (kind, _error, _traceback, /))]
    fn __exit__(this: Bound<Self>, kind: Option<Object>, _error: Object, _traceback: Object) -> PyResult<()> {
        let batch = lock(Self::collected(&this)).take();
        let Some(batch) = batch.filter(|_| kind.is_none()) else { return Ok(()) };
        views::check_apart(&batch.arrays)?;
        this.as_super().get().rank.submit(this.py(), batch)
    }
}

impl Group {
    fn collected<'a>(this: &'a Bound<Self>) -> &'a Mutex<Option<Batch>> {
        this.as_super().get().collected.as_ref().expect("a group collects")
    }
}
