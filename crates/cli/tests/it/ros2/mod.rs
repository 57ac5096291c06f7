//! `countersign ros2 rosbridge`, between a scripted client and a scripted rosbridge server.

mod confirmation;
mod halts;
mod operations;
mod rig;
mod senses;
