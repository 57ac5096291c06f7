//! The threads that agents' work runs on.

use std::sync::{Arc, RwLock};

use countersign_engine::Share;
use countersign_protocol::Code;
use serde_json::json;

use crate::world::World;

#[tokio::test]
async fn a_panic_fails_its_own_request_and_no_other() {
    let world = World::new("");
    let agent = world.agent("a", json!({})).await;
    for _ in 0..100 {
        let failed = Share::heavy(&agent).compute::<()>(|| panic!("a dependency's fault")).await;
        assert_eq!(failed.unwrap_err().code, Code::Unavailable);
    }
    assert_eq!(Share::heavy(&agent).compute(|| Ok(7)).await.unwrap(), 7);
}

#[tokio::test]
#[expect(clippy::await_holding_lock, reason = "it is what keeps the greedy tree's work from ending")]
async fn work_that_never_ends_holds_up_only_its_own_tree() {
    let (world, end) = (World::new(""), Arc::new(RwLock::new(())));
    let (greedy, other) = (world.agent("greedy", json!({})).await, world.agent("other", json!({})).await);
    let held = end.write().unwrap();
    let endless = |end: Arc<RwLock<()>>| Share::heavy(&greedy).run(async move { Ok(end.read().is_ok()) });
    let waiting: Vec<_> = std::iter::repeat_n(end.clone(), 2000).map(endless).collect();
    for share in [Share::heavy(&other), Share::light(Some(&greedy)), Share::own()] {
        assert!(share.compute(|| Ok(true)).await.unwrap());
    }
    drop(held);
    for work in waiting {
        assert!(work.await.unwrap());
    }
}
