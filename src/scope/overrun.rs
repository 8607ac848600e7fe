//! Tells the user of a deadline that stopped nothing, because the work never looked.

use std::sync::Arc;
use std::time::Duration;

use super::node::Node;
use crate::diagnostics::{self, Warning};
use crate::primitives::Time;

/// A scope that is left this long after a deadline that nothing noticed is worth a warning.
const OVERRUN: Duration = Duration::from_millis(200);

static OVERRUN_WARNING: Warning = Warning::new();

/// Tells of a deadline that passed in a scope that has been left, if no call has returned it.
#[cold]
pub(super) fn report_if_unnoticed(node: &Arc<Node>, now: Time) {
    let Some(stop) = node.stop().filter(|stop| stop.at == node.limit.at) else {
        return;
    };
    if !node.mark_reported() {
        return;
    }
    diagnostics::record_stop(&stop.cause);
    let overrun = now.since(stop.at);
    // A deadline that was already past when it was set says nothing of how long the work took.
    if overrun >= OVERRUN && !node.limit.began_expired() && !node.shape.has_manual_clock() {
        OVERRUN_WARNING.log(format_args!(
            "a scope {}, but ran on for {overrun:.1?} and nothing in it saw the stop. A scope does \
             not end a std or foreign call by itself: wrap that call in `hardstop::interrupt`, or \
             move it to a helper with `hardstop::call`",
            stop.cause
        ));
    }
}
