//! A mark that work passes on to the work that it starts, through the tokens that it makes.
//!
//! A pool uses it to recognise calls that come from its own jobs, on whichever thread.

use std::any::Any;
use std::sync::Arc;

use super::current::Current;
use super::with_current;

/// Plain data: dropping it runs no user code.
pub(crate) type Tag = Arc<dyn Any + Send + Sync>;

/// Restores the thread's earlier tag, on return or on a panic.
pub(super) struct Tagged<'a> {
    current: &'a Current,
    outer: Option<Tag>,
}

impl Current {
    pub(super) fn set_tag(&self, tag: Tag) -> Tagged<'_> {
        Tagged {
            current: self,
            outer: self.tag.replace(Some(tag)),
        }
    }
}

impl Drop for Tagged<'_> {
    fn drop(&mut self) {
        self.current.tag.replace(self.outer.take());
    }
}

/// The tag of the work that this thread is running.
pub(crate) fn tag() -> Option<Tag> {
    with_current(|current| current.tag.borrow().clone())
}

pub(crate) fn with_tag<T>(tag: &Tag, work: impl FnOnce() -> T) -> T {
    with_current(|current| {
        let _tagged = current.set_tag(tag.clone());
        work()
    })
}
