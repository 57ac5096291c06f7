//! The sweep against a plain simulation of the same command.

use countersign_protocol::Verdict;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use serde_json::json;

use crate::seeded;
use crate::table::{Table, fence};

/// An L-shaped floor with a pillar.
const FLOOR: [(f64, f64, f64, f64, bool); 3] =
    [(0.0, 0.0, 10.0, 4.0, false), (0.0, 0.0, 4.0, 10.0, false), (1.5, 1.5, 2.5, 2.5, true)];

fn is_inside(x: f64, y: f64, margin: f64) -> bool {
    let at = |x: f64, y: f64| {
        let within = |keep_out| {
            FLOOR.iter().any(|&(left, bottom, right, top, out)| {
                out == keep_out && (left..=right).contains(&x) && (bottom..=top).contains(&y)
            })
        };
        within(false) && !within(true)
    };
    (0..16)
        .map(|n| (f64::from(n) * std::f64::consts::TAU / 16.0).sin_cos())
        .all(|(sin, cos)| at(x + margin * cos, y + margin * sin))
}

/// Whether a disc of this radius stays on the floor for two seconds.
fn stays_inside([mut x, mut y, mut heading, forward, left, turn]: [f64; 6], radius: f64) -> bool {
    const STEP_S: f64 = 0.01;
    (0..200).all(|_| {
        let (sin, cos) = (heading + turn * STEP_S / 2.0).sin_cos();
        (x, y, heading) = (
            x + (forward * cos - left * sin) * STEP_S,
            y + (forward * sin + left * cos) * STEP_S,
            heading + turn * STEP_S,
        );
        is_inside(x, y, radius)
    })
}

#[test]
fn an_allowed_twist_stays_inside_and_a_clear_one_is_allowed() {
    for radius in [0.0, 0.3] {
        let mut table = Table::new(&format!("[[tool]]\nmatch = 'drive'\nkind = 'twist'\nradius_m = {radius:?}"));
        let limits = json!({ "geofence": fence(&FLOOR), "eStopBinding": "service" });
        let agent = table
            .issue(json!({ "agentDID": "did:a:a", "scope": { "allowedTools": ["*"] }, "physicalConstraints": limits }));
        let (table, counts) = (std::cell::RefCell::new(table), std::cell::Cell::new([0, 0]));
        let commands = [0.0..10.0, 0.0..5.0, -7.0..7.0, -2.0..2.0, -1.0..1.0, -4.0..4.0];
        let outcome = TestRunner::new(seeded(600)).run(&commands, |command @ [x, y, heading, forward, left, turn]| {
            let action = json!({
                "toolName": "drive",
                "parameters": { "linear": { "x": forward, "y": left }, "angular": { "z": turn } },
                "estimatedPhysicalImpact": { "duration_ms": 2000 },
            });
            let context =
                json!({ "environmentClass": "outdoor", "position": { "x": x, "y": y }, "heading_rad": heading });
            let verdict = table
                .borrow_mut()
                .check(&agent, &json!({ "requestedAction": action, "contextSnapshot": context }))
                .decision;
            match verdict {
                Verdict::Allow => prop_assert!(stays_inside(command, (radius - 0.001_f64).max(0.0))),
                _ => prop_assert!(!(is_inside(x, y, radius + 0.1) && stays_inside(command, radius + 0.1))),
            }
            counts.update(|[allowed, blocked]| {
                [allowed + u32::from(verdict == Verdict::Allow), blocked + u32::from(verdict == Verdict::Block)]
            });
            Ok(())
        });
        outcome.unwrap();
        assert!(counts.get().iter().all(|&count| count > 100), "the cases say little: {counts:?}");
    }
}

#[test]
fn a_path_along_a_comb_of_edges_is_refused_as_too_intricate_and_one_across_it_is_checked() {
    const TEETH: u32 = 20_000;
    let comb = (0..=TEETH).rev().map(|x| [f64::from(x), f64::from(x % 2)]);
    let ring: Vec<_> = [[0.0, -1.0], [f64::from(TEETH), -1.0]].into_iter().chain(comb).chain([[0.0, -1.0]]).collect();
    let feature =
        json!({ "type": "Feature", "properties": {}, "geometry": { "type": "Polygon", "coordinates": [ring] } });
    let limits = json!({ "geofence": { "type": "FeatureCollection", "frame": "map", "features": [feature] }, "eStopBinding": "service" });
    let mut table = Table::new("");
    let agent = table
        .issue(json!({ "agentDID": "did:a:a", "scope": { "allowedTools": ["*"] }, "physicalConstraints": limits }));
    for (x, y, rule) in [(f64::from(TEETH) - 0.1, 0.0, "geofence_too_intricate"), (5.0, -0.5, "within_limits")] {
        let action = json!({ "toolName": "go", "parameters": { "target": { "x": x, "y": y } } });
        let context = json!({ "environmentClass": "outdoor", "position": { "x": 0.1, "y": 0 } });
        let decision = table.check(&agent, &json!({ "requestedAction": action, "contextSnapshot": context }));
        assert_eq!(decision.rationale.matched_rule, rule);
    }
}
