//! Conditions in CEL, for rules and standing grants.

use std::cell::OnceCell;
use std::sync::{Arc, LazyLock};

use cel::common::ast::Expr;
use cel::{Env, ExecutionError, IdedExpr, RuntimeOptions};
use countersign_protocol::json::{self, Object};
use countersign_protocol::{Action, Context, text};
use serde_json::Value;

/// Work is bounded in steps, not time, so that load never changes a verdict.
const MAX_ITERATIONS: u64 = 1_000_000;

/// Parsing and evaluating recurse, and a standing grant's condition comes over the network.
const MAX_NESTING: u16 = 16;
const MAX_SOURCE_BYTES: usize = 4096;

const PARSER_STACK_BYTES: usize = 64 << 20;

const VARIABLES: [&str; 5] = ["parameters", "tool", "agent", "impact", "context"];
const TYPE_NAMES: [&str; 10] = ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    Arc::new(env)
});

pub(crate) struct Condition {
    expression: IdedExpr,
    /// The context is known only once the sensors have been consulted.
    pub(crate) reads_context: bool,
    /// It has no loop and no regular expression, so its time follows from the size of the request.
    pub(crate) is_simple: bool,
}

/// What a condition can see. It is converted when the first condition needs it.
pub(crate) struct Variables<'a> {
    action: &'a Action,
    agent: &'a str,
    context: Option<&'a Context>,
    converted: OnceCell<cel::Context<'static, 'static>>,
}

impl Condition {
    pub(crate) fn compile(source: &str) -> Result<Self, String> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(format!("the condition is over the limit of {MAX_SOURCE_BYTES} bytes"));
        }
        let expression = parse(source)?;
        let references = expression.references();
        // A macro binds the name that is its first argument.
        let squeezed: String = source.split_whitespace().collect();
        let is_bound = |name: &str| squeezed.contains(&format!("({name},")) || squeezed.contains(&format!(",{name},"));
        let is_known = |name: &&str| {
            VARIABLES.contains(name) || TYPE_NAMES.contains(name) || name.starts_with(['@', '_']) || is_bound(name)
        };
        if let Some(name) = references.variables().into_iter().find(|name| !is_known(name)) {
            let nearest = text::nearest(name, VARIABLES).unwrap_or_default();
            return Err(format!(
                "unknown variable `{name}`; did you mean `{nearest}`? (known: {})",
                VARIABLES.join(", ")
            ));
        }
        let reads_context = references.has_variable("context");
        Ok(Self { is_simple: is_simple(&expression), expression, reads_context })
    }

    /// The error holds no value from the request: it goes into the ledger, where secrets must not.
    pub(crate) fn holds(&self, variables: &Variables) -> Result<bool, String> {
        match variables.converted.get_or_init(|| variables.convert()).resolve(&self.expression) {
            Ok(cel::Value::Bool(holds)) => Ok(holds),
            Ok(_) => Err("its result is not true or false".into()),
            Err(ExecutionError::NoSuchKey(_)) => Err("a member that it reads is missing".into()),
            Err(ExecutionError::UndeclaredReference(name)) => Err(format!("`{name}` is not defined")),
            Err(error @ (ExecutionError::NoSuchOverload(_) | ExecutionError::IterationBudgetExceeded { .. })) => {
                Err(error.to_string())
            }
            Err(_) => Err("a value is not of the type or range that it expects".into()),
        }
    }
}

impl<'a> Variables<'a> {
    pub(crate) fn new(action: &'a Action, agent: &'a str, context: Option<&'a Context>) -> Self {
        Self { action, agent, context, converted: OnceCell::new() }
    }

    fn convert(&self) -> cel::Context<'static, 'static> {
        let mut variables = cel::Context::with_env(ENV.clone());
        variables.add_variable_from_value("parameters", object(&self.action.parameters));
        variables.add_variable_from_value("tool", &*self.action.tool_name);
        variables.add_variable_from_value("agent", self.agent);
        let impact = self.action.estimated_physical_impact.as_ref().map(json::to_value);
        for (name, members) in [("impact", impact), ("context", self.context.map(json::to_value))] {
            variables.add_variable_from_value(name, members.as_ref().map_or_else(|| object(&Object::new()), value));
        }
        variables
    }
}

fn is_simple(expression: &IdedExpr) -> bool {
    match &expression.expr {
        Expr::Ident(_) | Expr::Literal(_) => true,
        Expr::Select(select) => is_simple(&select.operand),
        Expr::List(list) => list.elements.iter().all(is_simple),
        Expr::Call(call) => {
            call.func_name != "matches" && call.target.as_deref().into_iter().chain(&call.args).all(is_simple)
        }
        _ => false,
    }
}

/// The parser can recurse once for each byte before it notices the depth, so it gets a stack with room for that.
fn parse(source: &str) -> Result<IdedExpr, String> {
    let parse = || {
        ENV.parser().max_recursion_depth(MAX_NESTING).parse(source).map_err(|errors| {
            let first = errors.errors.first().map(|error| format!("{} (column {})", error.msg, error.pos.1));
            format!("not valid CEL: {}", text::excerpt(&first.unwrap_or_default(), 200))
        })
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn_scoped(scope, parse);
        thread.map_err(|error| error.to_string())?.join().map_err(|_| "not valid CEL".to_owned())?
    })
}

fn value(json: &Value) -> cel::Value {
    match json {
        Value::Null => cel::Value::Null,
        Value::Bool(flag) => (*flag).into(),
        Value::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(signed), _) => signed.into(),
            (_, Some(unsigned)) => unsigned.into(),
            _ => number.as_f64().unwrap_or(f64::NAN).into(),
        },
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => cel::Value::List(Arc::new(items.iter().map(value).collect())),
        Value::Object(members) => object(members),
    }
}

fn object(members: &Object) -> cel::Value {
    members.iter().map(|(key, member)| (key.clone(), value(member))).collect::<std::collections::HashMap<_, _>>().into()
}
